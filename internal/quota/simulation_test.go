package quota_test

import (
	"container/heap"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// simulation runs calls through quota.Batch on a simulated clock. Of each decision it keeps only
// what Postgres would store.
type simulation struct {
	t      *testing.T
	random *rand.Rand
	rules  *quota.Rules
	ids    map[string]int32
	shapes map[int32]policy.Shape

	rows         map[counter.Key]counter.Row
	reservations map[quota.ID]*quota.Reservation
	calls        uint64
	lastDecision *quota.Decision

	elapsed time.Duration
	timers  timerHeap
}

var simulationStart = dbtime.FromStd(time.Date(2026, time.March, 10, 12, 0, 0, 0, time.UTC))

func newSimulation(t *testing.T, policyYAML string) *simulation {
	t.Helper()
	s := &simulation{
		t: t, random: rand.New(rand.NewPCG(1, 2)), ids: map[string]int32{}, shapes: map[int32]policy.Shape{},
		rows: map[counter.Key]counter.Row{}, reservations: map[quota.ID]*quota.Reservation{},
	}
	s.applyPolicy(policyYAML)
	return s
}

func (s *simulation) applyPolicy(policyYAML string) {
	s.t.Helper()
	p, err := policy.Parse("policy.yaml", []byte(policyYAML))
	if err != nil {
		s.t.Fatal(err)
	}
	for _, l := range p.Limits {
		if s.ids[l.Name] == 0 {
			id := int32(len(s.ids) + 1)
			s.ids[l.Name], s.shapes[id] = id, l.Shape
		}
	}
	s.rules = quota.NewRules(0, p, s.shapes, nil)
}

// decideBatch decides calls as one batch, and stores the changed counters.
func (s *simulation) decideBatch(calls ...*quota.Call) []quota.Result {
	s.t.Helper()
	for _, call := range calls {
		if call.ID == (quota.ID{}) {
			s.calls++
			binary.BigEndian.PutUint64(call.ID[:], s.calls)
		}
	}
	now := simulationStart.Add(s.elapsed)
	b := quota.NewBatch(s.rules, now, calls, s.reservations)
	for _, c := range b.Counters {
		row := s.rows[c.Key]
		row.Timeline.Slots, row.State.Demands = slices.Clone(row.Timeline.Slots), slices.Clone(row.State.Demands)
		if a := row.State.Adaptive; a != nil {
			row.State.Adaptive = new(*a)
		}
		c.Load(row)
	}
	s.lastDecision = b.Decide(now)
	for _, c := range b.Counters {
		if !c.IsChanged() {
			continue
		}
		write := c.BuildWrite()
		if !write.RequireRevision {
			write.Row.State = s.rows[c.Key].State
		}
		write.Row.Revision++
		s.rows[c.Key] = *write.Row
	}
	for _, r := range s.lastDecision.Results {
		if r.Err != nil {
			s.t.Fatal(r.Err)
		}
	}
	return s.lastDecision.Results
}

func (s *simulation) decide(call *quota.Call) *quota.Result {
	s.t.Helper()
	return &s.decideBatch(call)[0]
}

// reserve sends call count times, and fails the test unless each is granted.
func (s *simulation) reserve(count int, call quota.Call) []quota.ID {
	s.t.Helper()
	ids := make([]quota.ID, count)
	for i := range ids {
		callCopy := call
		if r := s.decide(&callCopy); r.Denial != nil {
			s.t.Fatalf("call %d of %s was denied: %s", i+1, call.User, r.Denial.Reason)
		}
		ids[i] = callCopy.ID
	}
	return ids
}

// assertDenied sends call, and fails the test unless it is denied for reason.
func (s *simulation) assertDenied(call quota.Call, reason quota.Reason) *quota.Denial {
	s.t.Helper()
	d := s.decide(&call).Denial
	if d == nil || d.Reason != reason {
		s.t.Fatalf("%s got the denial %+v, expected %s", call.User, d, reason)
	}
	return d
}

func (s *simulation) settle(ids ...quota.ID) {
	s.t.Helper()
	for _, id := range ids {
		s.decide(&quota.Call{Op: quota.Settle, ID: id})
	}
}

// newReserve returns a Reserve of tokens by the only user of tenant.
func newReserve(tenant string, tokens int64) quota.Call {
	return quota.Call{
		Op: quota.Reserve, User: tenant, Labels: map[string]string{"tenant": tenant},
		HasUsage: true, Usage: quota.Usage{Unsplit: tokens},
	}
}

func (s *simulation) schedule(d time.Duration, callback func()) {
	heap.Push(&s.timers, timer{s.elapsed + d, callback})
}

// advanceClock advances the clock by d, and runs the timers that become due, in order.
func (s *simulation) advanceClock(d time.Duration) {
	end := s.elapsed + d
	for len(s.timers) > 0 && s.timers[0].at <= end {
		next := heap.Pop(&s.timers).(timer)
		s.elapsed = next.at
		next.callback()
	}
	s.elapsed = end
}

// addJitter returns a random duration between 0.5 and 1.5 times d.
func (s *simulation) addJitter(d time.Duration) time.Duration {
	return d/2 + time.Duration(s.random.Int64N(int64(d)))
}

type timer struct {
	at       time.Duration
	callback func()
}

type timerHeap []timer

func (h *timerHeap) Len() int           { return len(*h) }
func (h *timerHeap) Less(i, j int) bool { return (*h)[i].at < (*h)[j].at }
func (h *timerHeap) Swap(i, j int)      { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *timerHeap) Push(x any)         { *h = append(*h, x.(timer)) }
func (h *timerHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}

// tenantWorkers is the workers of one tenant. Each makes its calls sequentially.
type tenantWorkers struct {
	call        quota.Call
	workerCount int
	// retryDelay is the mean time after which a denied worker retries. With zero it follows
	// retry_after.
	retryDelay time.Duration
	// getLatency returns the duration of a call. If it is nil, a call takes about a second.
	getLatency func() time.Duration

	openCount, grantCount int
	isStopped             bool
}

// startWorkers schedules the first call of each worker at the current time.
func (s *simulation) startWorkers(c tenantWorkers) *tenantWorkers {
	var sendCall func()
	sendCall = func() {
		if c.isStopped {
			return
		}
		call := c.call
		r := s.decide(&call)
		switch {
		case r.Denial != nil && c.retryDelay > 0:
			s.schedule(s.addJitter(c.retryDelay), sendCall)
			return
		case r.Denial != nil:
			s.schedule(r.Denial.RetryAt.Sub(r.At), sendCall)
			return
		case r.Limits[0].Used+r.Limits[0].Reserved > r.Limits[0].Max:
			s.t.Fatalf("granted past the maximum: %+v", r.Limits[0])
		}
		c.openCount, c.grantCount = c.openCount+1, c.grantCount+1
		latency := s.addJitter(time.Second)
		if c.getLatency != nil {
			latency = c.getLatency()
		}
		s.schedule(latency, func() {
			s.decide(&quota.Call{Op: quota.Settle, ID: call.ID, Latency: latency})
			delete(s.reservations, call.ID)
			c.openCount--
			s.schedule(5*time.Millisecond, sendCall)
		})
	}
	for range c.workerCount {
		s.schedule(0, sendCall)
	}
	return &c
}

// measureMeanSlots advances the clock by d, and returns each tenant's mean number of open calls.
func (s *simulation) measureMeanSlots(d time.Duration, tenants ...*tenantWorkers) []float64 {
	const samples = 200
	means := make([]float64, len(tenants))
	for range samples {
		s.advanceClock(d / samples)
		for i, c := range tenants {
			means[i] += float64(c.openCount) / samples
		}
	}
	return means
}

// measureMeanGrants advances the clock by several windows, and returns each tenant's mean number of
// grants in the preceding window.
func (s *simulation) measureMeanGrants(window time.Duration, tenants ...*tenantWorkers) []float64 {
	const samplesPerWindow, windows = 50, 3
	var totals [][]int
	means := make([]float64, len(tenants))
	for sample := range samplesPerWindow * (windows + 1) {
		s.advanceClock(window / samplesPerWindow)
		totals = append(totals, make([]int, len(tenants)))
		for i, c := range tenants {
			if totals[sample][i] = c.grantCount; sample >= samplesPerWindow {
				means[i] += float64(c.grantCount-totals[sample-samplesPerWindow][i]) / (samplesPerWindow * windows)
			}
		}
	}
	return means
}
