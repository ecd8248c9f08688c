package quota_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/quota"
)

func buildRegionPolicy(slots int, weights string) string {
	return fmt.Sprintf(`limits: {slots: {unit: requests, window: in-flight, max: %d, share: {by: [region, tenant], weights: {%s}}}}`, slots, weights)
}

func newRegionReserve(region, tenant string, tokens int64) quota.Call {
	call := newReserve(tenant, tokens)
	call.Labels["region"] = region
	return call
}

// divideMaxMin is the reference model: it divides capacity by progressive filling.
func divideMaxMin(capacity float64, demands, weights []float64) []float64 {
	const increment = 0.001
	shares := make([]float64, len(demands))
	for capacity > 0 && !slices.Equal(shares, demands) {
		for i := range shares {
			share := min(shares[i]+increment*weights[i], demands[i])
			capacity, shares[i] = capacity-(share-shares[i]), share
		}
	}
	return shares
}

// modelRegion is one group of the reference model. Its slices are indexed by tenant.
type modelRegion struct {
	weight           float64
	demands, weights []float64
}

// divideTwoLevels returns the share of each tenant, in the order of regions.
func divideTwoLevels(capacity float64, regions []modelRegion) (shares []float64) {
	demands, weights := make([]float64, len(regions)), make([]float64, len(regions))
	for i, region := range regions {
		weights[i] = region.weight
		for _, demand := range region.demands {
			demands[i] += demand
		}
	}
	for i, share := range divideMaxMin(capacity, demands, weights) {
		shares = append(shares, divideMaxMin(share, regions[i].demands, regions[i].weights)...)
	}
	return shares
}

// drawRegions returns two or three regions of up to three tenants, and their `weights`.
func drawRegions(random *rand.Rand) (regions []modelRegion, weightsYAML string) {
	var weights []string
	for i := range 2 + random.IntN(2) {
		region := modelRegion{weight: float64(1 + random.IntN(3))}
		weights = append(weights, fmt.Sprintf("r%d: %v", i, region.weight))
		for j := range 1 + random.IntN(3) {
			region.demands = append(region.demands, []float64{4, 12, 30, 90}[random.IntN(4)])
			region.weights = append(region.weights, float64(1+random.IntN(3)))
			weights = append(weights, fmt.Sprintf("t%d%d: %v", i, j, region.weights[j]))
		}
		regions = append(regions, region)
	}
	return regions, strings.Join(weights, ", ")
}

func TestTwoLevelSharesMatchTheMaxMinModel(t *testing.T) {
	const slots = 90
	for seed := range uint64(16) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(seed, 0))
			regions, weightsYAML := drawRegions(random)
			s := newSimulation(t, buildRegionPolicy(slots, weightsYAML))
			var tenants []*tenantWorkers
			for i, region := range regions {
				for j, demand := range region.demands {
					tenants = append(tenants, s.startWorkers(tenantWorkers{
						call:        newRegionReserve(fmt.Sprint("r", i), fmt.Sprintf("t%d%d", i, j), 0),
						workerCount: int(demand), retryDelay: time.Duration(100+random.IntN(150)) * time.Millisecond,
					}))
					s.advanceClock(time.Duration(random.IntN(300)) * time.Millisecond)
				}
			}
			s.advanceClock(3 * time.Second)
			got, expected := s.measureMeanSlots(4*time.Second, tenants...), divideTwoLevels(slots, regions)
			for i := range expected {
				// Slots are indivisible, so a small share can differ by one.
				if math.Abs(got[i]-expected[i]) > max(expected[i]/10, 1) {
					t.Fatalf("got %.1f, expected %.1f for %+v", got, expected, regions)
				}
			}
		})
	}
}

func TestUnusedShareGoesToSiblingsFirst(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, buildRegionPolicy(120, ""))
	var tenants []*tenantWorkers
	for _, member := range [][2]string{{"us", "a"}, {"us", "b"}, {"us", "c"}, {"eu", "a"}} {
		tenants = append(tenants, s.startWorkers(tenantWorkers{call: newRegionReserve(member[0], member[1], 0), workerCount: 150, retryDelay: 300 * time.Millisecond}))
	}
	s.advanceClock(3 * time.Second)
	assertShares(t, s.measureMeanSlots(2*time.Second, tenants...), 20, 20, 20, 60)
	tenants[0].isStopped = true
	s.advanceClock(3 * time.Second)
	assertShares(t, s.measureMeanSlots(2*time.Second, tenants[1:]...), 30, 30, 60)
	tenants[3].isStopped = true
	s.advanceClock(3 * time.Second)
	assertShares(t, s.measureMeanSlots(2*time.Second, tenants[1:3]...), 60, 60)
}

func TestRollingLimitIsSharedOnTwoLevels(t *testing.T) {
	t.Parallel()
	const window = 10 * time.Second
	s := newSimulation(t, `limits: {tokens: {unit: tokens, window: rolling 10s, max: 60000, share: {by: [region, tenant]}}}`)
	var tenants []*tenantWorkers
	for _, member := range [][2]string{{"us", "a"}, {"us", "b"}, {"us", "c"}, {"eu", "a"}} {
		tenants = append(tenants, s.startWorkers(tenantWorkers{call: newRegionReserve(member[0], member[1], 100), workerCount: 80, retryDelay: time.Second}))
		s.advanceClock(time.Second)
	}
	s.advanceClock(2 * window)
	assertShares(t, s.measureMeanGrants(window, tenants...), 100, 100, 100, 300)
}

func TestPlanWeightAppliesToAGroupOnlyIfItIsAnAccount(t *testing.T) {
	t.Parallel()
	for accountYAML, expected := range map[string][]float64{"": {30, 10, 40}, "account: region\n": {30, 30, 20}} {
		s := newSimulation(t, accountYAML+buildRegionPolicy(80, "pro: 3"))
		var tenants []*tenantWorkers
		for i, member := range [][2]string{{"us", "pro"}, {"us", "free"}, {"eu", "free"}} {
			call := newRegionReserve(member[0], strconv.Itoa(i), 0)
			if call.Labels["plan"] = member[1]; accountYAML != "" && member[0] == "us" {
				call.Labels["plan"] = "pro"
			}
			tenants = append(tenants, s.startWorkers(tenantWorkers{call: call, workerCount: 100, retryDelay: 300 * time.Millisecond}))
		}
		s.advanceClock(3 * time.Second)
		assertShares(t, s.measureMeanSlots(2*time.Second, tenants...), expected...)
	}
}

func TestLargeGroupDoesNotEvictTheDemandOfASmallOne(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, buildRegionPolicy(10, ""))
	s.reserve(3, newRegionReserve("eu", "a", 0))
	held := s.reserve(7, newRegionReserve("us", "a", 0))
	for i := range 400 {
		if s.assertDenied(newRegionReserve("us", strconv.Itoa(i), 0), quota.Busy); i == 200 {
			s.assertDenied(newRegionReserve("eu", "a", 0), quota.Busy)
		}
	}
	s.settle(held[0])
	s.assertDenied(newRegionReserve("us", "0", 0), quota.Busy)
	s.reserve(1, newRegionReserve("eu", "a", 0))

	for i := range 400 {
		s.assertDenied(newRegionReserve(strconv.Itoa(i), "a", 0), quota.Busy)
	}
	if demands := s.rows[counter.Key{Limit: 1}].State.Demands; len(demands) != 64 {
		t.Errorf("the row has %d demands, expected 64", len(demands))
	}
}

func TestShareLabelsCanChangeUnderOpenCalls(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, buildSharedSlotsPolicy(4))
	held := s.reserve(4, newRegionReserve("us", "a", 0))
	for _, by := range []string{"[region, tenant]", "region", "[tenant, region]", "tenant"} {
		s.assertDenied(newRegionReserve("eu", "b", 0), quota.Busy)
		s.applyPolicy(`limits: {slots: {unit: requests, window: in-flight, max: 4, share: {by: ` + by + `}}}`)
		s.settle(held[0])
		s.advanceClock(2 * time.Second) // The demand from the earlier policy expires.
		held = append(held[1:], s.reserve(1, newRegionReserve("eu", "b", 0))...)
	}
	s.settle(held...)
	s.assertNothingReserved()
}

func TestChildIsExemptFromTheLoadsOfAnUnrecordedParent(t *testing.T) {
	t.Parallel()
	s := newSimulation(t, `limits: {calls: {unit: requests, window: rolling 1m, max: 4, share: {by: [region, tenant]}}}`)
	child := newRegionReserve("us", "a", 0)
	child.Parent, child.ParentRequest = quota.NewID("a", "parent"), &quota.ParentRequest{RequestID: "parent", Labels: child.Labels}
	s.reserve(1, child)
	s.assertNothingReserved()
}
