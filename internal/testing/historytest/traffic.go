package historytest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
	"uuid"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/testing/rationtest"
)

// EveryWindowPolicy has a limit of every window kind.
const EveryWindowPolicy = `
limits:
  minute: {per: user, unit: tokens, window: minute, max: 900}
  hour: {per: tenant, unit: requests, window: hour, max: 50, weights: {search: 3}}
  day: {per: user, unit: tokens, window: day, max: 3000, alert_at: [50%]}
  month: {unit: usd, window: month, max: 100}
  first: {per: user, unit: tokens, window: first-use 30h, max: 5000}
  rolling: {per: [user, model], unit: usd, window: rolling 48h, max: 1}
  shared: {unit: tokens, window: rolling 2h, max: 90000, share: {by: tenant}}
  bucket: {per: user, unit: tokens, window: refill 10m, max: 2000}
  rate: {per: user, unit: requests, window: refill 1s, max: 9}
  slots: {per: model, unit: requests, window: in-flight, max: 40, share: {by: tenant}}
  size: {unit: tokens, window: request, max: 800}
  credit: {per: user, unit: usd, window: lifetime, max: 0.05}
prices:
  small: {input: 1, output: 2}
  large: {input: 3, output: 15, per_request: 0.0001, reasoning: 20, per_item: {web_search: 0.0001}, rules: [{when: {service_tier: batch}, multiplier: 0.5}]}
`

// Traffic sends every kind of call and operator action at random, and advances the clock.
type Traffic struct {
	*rand.Rand
	// OmitsDetails keeps every usage to the fields that stored format 1 had.
	OmitsDetails bool

	t            *testing.T
	s            *rationtest.Service
	now          time.Time
	reservations []*quota.Call
}

// NewTraffic returns a generator for s, which must have [EveryWindowPolicy].
func NewTraffic(t *testing.T, s *rationtest.Service, seed uint64) *Traffic {
	return &Traffic{Rand: rand.New(rand.NewPCG(seed, 0)), t: t, s: s, now: s.Now()}
}

// SendCalls sends callCount calls, some of which are refused or invalid.
func (r *Traffic) SendCalls(callCount int) {
	for range callCount {
		if r.IntN(12) == 0 {
			r.advanceClock()
		}
		call := r.newCall()
		result, err := r.s.Replicas[0].GetEngine().Do(r.t.Context(), call)
		if known, ok := errors.AsType[*quota.Error](err); err != nil && (!ok || known.Code > quota.Precondition) {
			r.t.Fatalf("%+v: %v", call, err)
		}
		if err == nil && result.Denial == nil && call.Op == quota.Reserve {
			r.reservations = append(r.reservations, call)
		}
	}
}

func (r *Traffic) advanceClock() {
	r.now = r.now.Add(time.Duration(1+r.IntN(10)) * PickOne(r, time.Second, time.Minute, time.Minute, 10*time.Minute, time.Hour))
	r.s.SetTime(r.now)
	r.s.WaitForExpiry()
	RequireNoError(r.t, r.s.Replicas[0].GetEngine().DeleteEndedCounters(r.t.Context()))
}

// PickOne returns a random one of choices.
func PickOne[T any](r *Traffic, choices ...T) T { return choices[r.IntN(len(choices))] }

func (r *Traffic) newCall() *quota.Call {
	pickAmount := func() int64 { return r.Int64N(250) }
	c := &quota.Call{Actor: "test", HasUsage: true, Usage: PickOne(r,
		quota.Usage{}, NewUsage(pickAmount()), quota.Usage{Input: pickAmount(), Output: pickAmount()}, quota.Usage{Input: pickAmount(), CacheRead: pickAmount(), Estimated: true},
		quota.Usage{Output: pickAmount(), CostNanoUSD: 1000 * pickAmount(), CostGiven: true})}
	if !r.OmitsDetails {
		addDetails(&c.Usage)
	}
	kind := r.IntN(20)
	if kind < 9 && len(r.reservations) > 0 {
		c.ID = r.pickReservation().ID
		c.Op = PickOne(r, quota.Settle, quota.Settle, quota.Refund, quota.Extend)
		c.HasUsage, c.TTL = r.IntN(5) > 0, PickOne(r, 0, 5*time.Hour)
		return c
	}

	if kind >= 18 && len(r.reservations) > 0 { // another attempt at a Reserve, or the Abandon of one
		if earlier := r.pickReservation(); earlier.RequestID != "" {
			c.Op, c.AttemptID = PickOne(r, quota.Reserve, quota.Abandon, quota.Abandon), PickOne(r, uint64(1), 1, 2)
			c.User, c.RequestID, c.Labels, c.Usage, c.Parent = earlier.User, earlier.RequestID, earlier.Labels, earlier.Usage, earlier.Parent
			return c
		}
	}

	c.User, c.RequestID = fmt.Sprint("u", r.IntN(4)), r.newRequestID()
	c.Labels = map[string]string{"model": PickOne(r, "small", "large"), "tenant": PickOne(r, "t1", "t2"), "feature": PickOne(r, "chat", "search")}
	switch c.Op = quota.Reserve; kind {
	case 9:
		c.Op, c.Limit, c.Amount = quota.Grant, PickOne(r, "day", "first", "credit", "minute"), 1+pickAmount()
		c.Labels = nil
	case 10:
		c.Op, c.Limit, c.Amount = quota.Adjust, PickOne(r, "day", "first", "credit", "minute", "rolling", "bucket"), PickOne(r, 0, pickAmount())
		maps.DeleteFunc(c.Labels, func(name, _ string) bool { return name != "model" || c.Limit != "rolling" })
	case 11, 12:
		c.Op, c.OccurredAt = quota.Record, PickOne(r, 0, dbtime.FromStd(r.now.Add(-time.Duration(r.IntN(30*60))*time.Minute)))
	case 13:
		if len(r.reservations) > 0 {
			parent := r.pickReservation()
			c.User, c.Parent = parent.User, parent.ID
		}
	default:
		c.TTL, c.AttemptID = PickOne(r, time.Minute, time.Hour, 30*time.Hour), 1
	}
	return c
}

// newRequestID returns none, one that gives a random id, or one that gives an id with the current time.
func (r *Traffic) newRequestID() string {
	number := r.Uint64()
	if number%2 == 0 {
		return PickOne(r, "", NewTimedRequestID(r.now))
	}
	return PickOne(r, "", fmt.Sprint(number))
}

// addDetails gives details to some of the usages that have output tokens.
func addDetails(u *quota.Usage) {
	switch u.Output % 8 {
	case 1:
		u.SetDetails(&quota.Details{Model: "large-001", ServiceTier: "batch", TokenDetails: map[string]int64{"reasoning": u.Output / 2}})
	case 2:
		u.SetDetails(&quota.Details{Model: "large", ItemCounts: map[string]int64{"web_search": 2}})
	case 3:
		u.SetDetails(&quota.Details{AdditionalModels: []quota.ModelUsage{{Model: "large", Input: 9}}, ProviderCostNanoUSD: new(int64(1000))})
	}
}

// pickReservation usually returns one of the latest reservations, and sometimes any.
func (r *Traffic) pickReservation() *quota.Call {
	return r.reservations[len(r.reservations)-1-r.IntN(min(len(r.reservations), PickOne(r, 3, 3, 10, 1000)))]
}

// RecordForUsers records one token for each of users, with all calls submitted at once.
func RecordForUsers(t *testing.T, e *engine.Engine, users []int) {
	var pending sync.WaitGroup
	pending.Add(len(users))
	jobs := make([]*engine.Job, len(users))
	for i, user := range users {
		call := &quota.Call{Op: quota.Record, User: fmt.Sprint("u", user), HasUsage: true, Usage: NewUsage(1)}
		jobs[i] = &engine.Job{Call: call, Done: func(j *engine.Job) {
			defer pending.Done()
			if j.Result.Err != nil {
				t.Error(j.Result.Err)
			}
		}}
		if err := call.Prepare(); err != nil {
			t.Error(err)
		}
	}
	e.Submit(jobs...)
	pending.Wait()
}

// StartLoad calls sendCalls repeatedly for each replica of s, in a goroutine for each, until the test ends.
func StartLoad(t *testing.T, s *rationtest.Service, sendCalls func(*engine.Engine, *rand.Rand)) {
	var load sync.WaitGroup
	t.Cleanup(load.Wait)
	for i, replica := range s.Replicas {
		load.Go(func() {
			for random := rand.New(rand.NewPCG(1, uint64(i))); t.Context().Err() == nil; {
				sendCalls(replica.GetEngine(), random)
			}
		})
	}
}

// NewTimedRequestID returns a UUIDv7 of the time at, so that the reservation's id begins with that time.
func NewTimedRequestID(at time.Time) string {
	id := uuid.NewV7()
	copy(id[:], binary.BigEndian.AppendUint64(nil, uint64(at.UnixMilli()))[2:])
	return id.String()
}
