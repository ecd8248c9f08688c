//go:build linux

package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/testcluster"
)

// A group of workers, on different replicas, requests more than one team's limit, and then moves to
// the next team. So calls constantly compete for the last capacity of a limit.
const (
	workersPerGroup = 4
	usersPerTeam    = 3
	requestsPerTeam = 40
)

// request is the calls and responses of one request id.
type request struct {
	id               string
	team, user       int
	isRecord         bool  // it is a Record of the estimate, not a Reserve
	estimate         int64 // never less than the charge
	opened           span
	granted          bool
	hasFailedAttempt bool   // an attempt may have got no response, and may still take effect
	reservationID    string // empty if no response had it

	state  string // settled or refunded; empty if it was left to expire
	charge int64
	closed span
	// correction is what an operator added to charge, during corrected.
	correction int64
	corrected  span
	// isReleased means that no attempt received the grant, so it expired uncharged. The checker sets it.
	isReleased bool
}

// span is the interval from a call's first attempt to its response.
type span struct{ from, to time.Duration }

func formatUser(team, user int) string { return fmt.Sprint(team, "/", user) }

// load is the workers and their recorded requests.
type load struct {
	*cluster
	startedAt     time.Time
	callers       [3]*caller
	admins        [3]rationv1.AdminServiceClient
	accountSetUps sync.Map       // a *sync.Once for each team
	groupRequests []atomic.Int64 // the number of requests that each group has started
	workers       []*worker
}

// caller is a client of one replica.
type caller struct {
	*client.Client
	responseCount atomic.Int64
	failures      atomic.Int64 // including those that the client hides by retrying
}

func newLoad(c *cluster, groupCount int, seed uint64) *load {
	l := &load{cluster: c, startedAt: time.Now(), groupRequests: make([]atomic.Int64, groupCount)}
	for i, r := range c.replicas {
		l.callers[i], l.admins[i] = l.newCaller(r.clientProxy.Addr()), l.newAdminClient(r.clientProxy.Addr())
	}
	for n := range groupCount * workersPerGroup {
		l.workers = append(l.workers, &worker{load: l, number: n, replicaIndex: n % len(l.callers), random: rand.New(rand.NewPCG(seed, uint64(n)))})
	}
	return l
}

func (c *cluster) newCaller(addr string) *caller {
	to := new(caller)
	var err error
	// The workers retry calls themselves, so that they know when each response arrived.
	to.Client, err = client.New(addr, client.WithKey(testcluster.CallerKey), client.WithTimeout(time.Second),
		client.WithMaxOwed(1), client.WithOnLost(func(client.Lost) {}),
		client.WithDialOptions(grpc.WithStreamInterceptor(to.countStreamFailures)))
	c.requireNoError(err)
	c.t.Cleanup(func() { _ = to.Close(context.Background()) })
	return to
}

// runUnderLoad runs the workers while f runs. When it returns, every call has its response.
func (l *load) runUnderLoad(f func()) {
	ctx, abort := context.WithCancel(l.t.Context())
	var stop atomic.Bool
	var working sync.WaitGroup
	defer working.Wait()
	defer abort() // if f fails the test
	for _, w := range l.workers {
		working.Go(func() {
			for !stop.Load() && ctx.Err() == nil {
				w.runRequest(ctx)
			}
		})
	}
	f()
	stop.Store(true)
	done := make(chan struct{})
	go func() { working.Wait(); close(done) }()
	l.waitForSignal("every call has a response", done)
}

func (l *load) getElapsed() time.Duration { return time.Since(l.startedAt) }

func (l *load) countResponses() (total int64) {
	for _, c := range l.callers {
		total += c.responseCount.Load()
	}
	return total
}

// waitForResponses waits for count more responses from each replica other than except, which may be
// nil.
func (l *load) waitForResponses(count int64, except *replica) {
	l.t.Helper()
	var targetCounts [len(l.callers)]int64
	for i, c := range l.callers {
		targetCounts[i] = c.responseCount.Load() + count
	}
	for i, c := range l.callers {
		if l.replicas[i] != except {
			l.waitUntil(fmt.Sprint("replica ", i, " responds again"), func() bool { return c.responseCount.Load() >= targetCounts[i] })
		}
	}
}

func (l *load) listRequests() (all []*request) {
	for _, w := range l.workers {
		all = append(all, w.requests...)
	}
	return all
}

type worker struct {
	*load
	number       int
	replicaIndex int // the replica that it calls
	lastAccount  int // the team that it last set up
	random       *rand.Rand
	requests     []*request
	violations   []violation
}

func (w *worker) drawWithPercentChance(percent int) bool { return w.random.IntN(100) < percent }

// runRequest makes one request, and settles it, refunds it or leaves it to expire.
func (w *worker) runRequest(ctx context.Context) {
	group := w.number / workersPerGroup
	r := &request{
		id:   fmt.Sprint(w.number, "-", len(w.requests)),
		team: int(w.groupRequests[group].Add(1))/requestsPerTeam*len(w.groupRequests) + group,
		user: w.random.IntN(usersPerTeam), estimate: 50 + w.random.Int64N(100), isRecord: w.drawWithPercentChance(3),
	}
	w.setUpAccount(ctx, r.team)
	w.requests = append(w.requests, r)
	clientRequest := client.Request{
		ID: r.id, User: formatUser(r.team, r.user), Labels: map[string]string{"team": fmt.Sprint(r.team)},
		Estimate: client.Usage{Tokens: r.estimate}, TTL: time.Hour,
	}
	if r.isRecord {
		r.granted, r.state, r.charge = true, "settled", r.estimate
		r.opened = w.callWithRetries(ctx, r, func(c *client.Client) error {
			return getError(c.Record(ctx, client.Record{ID: r.id, User: clientRequest.User, Labels: clientRequest.Labels, Usage: clientRequest.Estimate}))
		})
		return
	}
	if w.drawWithPercentChance(10) {
		clientRequest.TTL = time.Second
	}
	r.opened = w.callWithRetries(ctx, r, func(c *client.Client) error { return r.reserve(ctx, c, clientRequest) })
	if r.reservationID == "" || clientRequest.TTL == time.Second && w.drawWithPercentChance(50) {
		return
	}
	if r.state = "refunded"; w.drawWithPercentChance(80) {
		r.state, r.charge = "settled", 1+w.random.Int64N(r.estimate)
	}
	waitForDuplicate := func() {}
	if w.drawWithPercentChance(w.racePercent) {
		waitForDuplicate = w.sendDuplicateClose(ctx, r)
	}
	r.closed = w.callWithRetries(ctx, r, func(c *client.Client) error { return r.close(ctx, c) })
	if waitForDuplicate(); w.hasCredit && r.state == "settled" && w.drawWithPercentChance(5) {
		w.correctCharge(ctx, r)
	}
}

// sendDuplicateClose sends r's Settle or Refund to another replica in the background.
// The returned function waits for the response, and checks it.
func (w *worker) sendDuplicateClose(ctx context.Context, r *request) (wait func()) {
	sentAt, other, result := w.getElapsed(), w.callers[(w.replicaIndex+1)%len(w.callers)], make(chan error, 1)
	go func() { result <- r.close(ctx, other.Client) }()
	return func() {
		r.closed.from = sentAt
		if err := <-result; slices.Contains(finalCodes, status.Code(err)) {
			w.violations = append(w.violations, violation{unexpectedError, fmt.Sprintf("the duplicate of request %s: %v", r.id, err)})
		}
	}
}

func (r *request) reserve(ctx context.Context, c *client.Client, clientRequest client.Request) error {
	held, err := c.Reserve(ctx, clientRequest)
	_, denied := errors.AsType[*client.DeniedError](err)
	switch {
	case denied && r.granted, err == nil && r.reservationID != "" && r.reservationID != held.ID:
		return status.Error(codes.DataLoss, "a duplicate did not find the reservation")
	case denied:
	case err == nil:
		r.granted, r.reservationID = true, held.ID
	case status.Code(err) == codes.FailedPrecondition && clientRequest.TTL == time.Second:
		r.granted = true // by an earlier attempt, and it has expired
	default:
		return err
	}
	return nil
}

func (r *request) close(ctx context.Context, c *client.Client) error {
	held := c.Resume(r.reservationID)
	if r.state == "refunded" {
		return held.Refund(ctx)
	}
	return held.Settle(ctx, client.Usage{Tokens: r.charge})
}

func getError[T any](_ T, err error) error { return err }

var finalCodes = []codes.Code{
	codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Internal, codes.DataLoss,
}

// callWithRetries retries call until it gets a final response, on the next replica after each
// failure. It then duplicates some of the calls that took effect, which must change nothing.
func (w *worker) callWithRetries(ctx context.Context, r *request, call func(*client.Client) error) span {
	if w.drawWithPercentChance(w.switchPercent) {
		w.replicaIndex = w.random.IntN(len(w.callers))
	}
	s := span{from: w.getElapsed()}
	for ; ctx.Err() == nil; w.replicaIndex = (w.replicaIndex + 1) % len(w.callers) {
		to := w.callers[w.replicaIndex]
		failures := to.failures.Load()
		err := call(to.Client)
		r.hasFailedAttempt = r.hasFailedAttempt || err != nil || to.failures.Load() != failures
		if err != nil && !slices.Contains(finalCodes, status.Code(err)) {
			time.Sleep(20 * time.Millisecond)
			continue
		}
		if err != nil {
			w.violations = append(w.violations, violation{unexpectedError, fmt.Sprintf("request %s: %v", r.id, err)})
		}
		if to.responseCount.Add(1); s.to == 0 {
			s.to = w.getElapsed()
		}
		if !r.granted || !w.drawWithPercentChance(w.duplicatePercent) {
			break
		}
	}
	return s
}

func (c *caller) countStreamFailures(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	return &failureCountingStream{stream, &c.failures}, err
}

type failureCountingStream struct {
	grpc.ClientStream
	failures *atomic.Int64
}

func (s *failureCountingStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	failed := func(r *rationv1.Result) bool { return r.GetError() != nil }
	if err != nil || slices.ContainsFunc(message.(*rationv1.MultiplexResponse).GetResults(), failed) {
		s.failures.Add(1)
	}
	return err
}
