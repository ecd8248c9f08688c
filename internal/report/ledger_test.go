package report_test

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

func TestReportsAgreeWithTheLedger(t *testing.T) {
	t.Parallel()
	for seed, onExpiry := range []string{"charge", "charge", "release"} {
		t.Run(fmt.Sprintf("seed %d", seed), func(t *testing.T) {
			s := startService(t, "on_expiry: "+onExpiry+"\n"+unlimitedPolicy)
			s.SetTime(time.Date(2026, time.March, 31, 12, 0, 0, 0, time.UTC))

			var rollups sync.WaitGroup
			done := make(chan struct{})
			for range 2 {
				rollups.Go(func() {
					for {
						select {
						case <-done:
							return
						case <-time.After(20 * time.Millisecond):
							mustSucceed(s.Store.RunRollup(t.Context(), time.Unix(0, 0)))
						}
					}
				})
			}
			sendRandomCalls(s, rand.New(rand.NewPCG(uint64(seed), 0)))
			s.WaitForExpiry()
			close(done)
			rollups.Wait()

			if onExpiry == "charge" {
				s.AssertRows(`SELECT DISTINCT b.kind FROM ration.history a JOIN ration.history b ON (b.id, b.step) = (a.id, a.step + 1)
					WHERE a.kind = 'expire' ORDER BY 1`, "refund", "settle")
			}
			assertReportsMatchLedger(s)
		})
	}
}

// sendRandomCalls sends every kind of call, across the end of a month.
func sendRandomCalls(s service, random *rand.Rand) {
	type reservation struct{ id, user string }
	created, ctx := []reservation{{s.reserveTokens("u0", 1, nil).GetReservationId(), "u0"}}, s.t.Context()
	for range 400 {
		user, earlier := fmt.Sprint("u", random.IntN(4)), created[max(0, len(created)-1-random.IntN(12))]
		usage := &rationv1.Usage{Tokens: random.Int64N(1000)}
		l := labels{"model": fmt.Sprint("m", random.IntN(3))}
		if random.IntN(2) == 0 {
			l["team"] = fmt.Sprint("t", random.IntN(2))
		}
		var err error
		switch n := random.IntN(20); {
		case n < 8:
			request := &rationv1.ReserveRequest{User: user, Labels: l, Estimate: usage}
			if n < 2 {
				request.User, request.ParentId = earlier.user, earlier.id
			}
			var r *rationv1.ReserveResponse
			if r, err = s.quota.Reserve(ctx, request); err == nil {
				created = append(created, reservation{r.GetReservationId(), request.GetUser()})
			}
		case n < 12:
			_, err = s.quota.Settle(ctx, &rationv1.SettleRequest{ReservationId: earlier.id, Usage: usage})
		case n < 14:
			_, err = s.quota.Refund(ctx, &rationv1.RefundRequest{ReservationId: earlier.id})
		case n < 16:
			_, err = s.quota.Extend(ctx, &rationv1.ExtendRequest{ReservationId: earlier.id, Estimate: usage, Ttl: durationpb.New(time.Hour)})
		case n < 18:
			occurred := timestamppb.New(s.Now().Add(-time.Duration(random.IntN(50)) * time.Hour))
			_, err = s.quota.Record(ctx, &rationv1.RecordRequest{User: user, Labels: l, Usage: usage, OccurredAt: occurred})
		default:
			s.AdvanceClock(time.Duration(random.IntN(90)) * time.Minute)
		}
		if err != nil && status.Code(err) != codes.FailedPrecondition {
			panic(err)
		}
	}
}

func assertReportsMatchLedger(s service) {
	const (
		sums    = "coalesce(sum(requests), 0), coalesce(sum(tokens), 0), coalesce(sum(cost_usd) * 1e9, 0)::bigint"
		charged = " FROM ration.ledger WHERE created_at >= $1 AND created_at < $2 AND (requests > 0 OR tokens > 0) "
	)
	s.WaitUntil("the sums are current", func() bool { return s.getOverview("").GetBehind() == nil })
	for _, window := range []string{"day", "month"} {
		for _, at := range []time.Time{s.Now(), time.Date(2026, time.March, 31, 0, 0, 0, 0, time.UTC)} {
			for _, by := range []string{"user", "model", "team"} {
				for _, request := range []*rationv1.TopRequest{{}, {User: "u1"}, {Since: timestamppb.New(at.Add(-40 * time.Hour))}} {
					request.Window, request.At, request.By = window, timestamppb.New(at), by
					top := s.getTop(request)
					const ofUser = "AND $3 IN ('', user_id) "
					start, end := top.GetStart().AsTime(), top.GetEnd().AsTime()
					assertLines(s.t, request.String(), formatLines(top.GetSpenders(), formatSpender), s.Query(
						"SELECT $4 || '=' || CASE $4 WHEN 'user' THEN user_id ELSE labels->>$4 END, "+sums+charged+ofUser+
							"AND ($4 = 'user' OR labels ? $4) GROUP BY 1 ORDER BY 4 DESC, 1", start, end, request.GetUser(), by))
					assertLines(s.t, "the total of "+request.String(), formatSpend(top.GetTotal()), s.Query("SELECT "+sums+charged+ofUser, start, end, request.GetUser()))
				}
			}
			overview := mustSucceed(s.admin.GetOverview(s.t.Context(), &rationv1.GetOverviewRequest{Window: window, At: timestamppb.New(at)}))
			interval := overview.GetEnd().AsTime().Sub(overview.GetStart().AsTime()) / time.Duration(len(overview.GetPoints()))
			for _, p := range overview.GetPoints() {
				start := p.GetStart().AsTime()
				assertLines(s.t, "the point at "+start.String(), formatSpend(p.GetSpend()), s.Query("SELECT "+sums+charged, start, start.Add(interval)))
			}
		}
	}
	for _, user := range []string{"u0", "u1", "u2", "u3"} {
		month := s.explainUser(user).GetMonth()
		if month.GetTotal().GetTokens() == 0 {
			s.t.Errorf("%s spent nothing in the last month, so this checks nothing", user)
		}
		assertLines(s.t, "the labels of "+user, formatLines(month.GetLabels(), formatSpender), s.Query(
			"SELECT key || '=' || value, "+sums+" FROM (SELECT *"+charged+"AND user_id = $3) AS l, jsonb_each_text(jsonb_build_object('caller', caller) || labels) "+
				"GROUP BY key, value ORDER BY key, 4 DESC", month.GetStart().AsTime(), month.GetEnd().AsTime(), user))
	}
}
