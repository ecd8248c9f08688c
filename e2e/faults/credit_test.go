//go:build linux

package faults

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/testcluster"
)

// In a workload with credit, every second team is an account. Its plan and its credits each have an
// equal part of the team's maximum, so its calls have the same right answers as another team's.
const creditsPerTeam = 3

// adminTimeout is long enough for every group's change to an account to wait its turn.
const adminTimeout = 5 * time.Second

func (w workload) isAccount(team int) bool { return w.hasCredit && team%2 == 1 }

// getPart returns the amount of an account's plan, and of each of its credits.
func (w workload) getPart() int64 { return w.teamMax / (creditsPerTeam + 1) }

func (c *cluster) newAdminClient(addr string) rationv1.AdminServiceClient {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	c.requireNoError(err)
	c.t.Cleanup(func() { _ = conn.Close() })
	return rationv1.NewAdminServiceClient(conn)
}

// callAdminWithRetries is callWithRetries for an operator's call.
func (w *worker) callAdminWithRetries(ctx context.Context, id string, call func(context.Context, rationv1.AdminServiceClient) error) span {
	return w.callWithRetries(ctx, &request{id: id, granted: true}, func(*client.Client) error {
		ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+testcluster.AdminKey), adminTimeout)
		defer cancel()
		return call(ctx, w.admins[w.replicaIndex])
	})
}

// setUpAccount gives a team its plan and its credits. Each worker of the group grants those, with the same ids.
func (w *worker) setUpAccount(ctx context.Context, team int) {
	if !w.isAccount(team) || w.lastAccount == team {
		return
	}
	w.lastAccount = team
	account := strconv.Itoa(team)
	// Changes to accounts run one at a time, so the other workers wait here and not in that queue.
	once, _ := w.accountSetUps.LoadOrStore(team, new(sync.Once))
	once.(*sync.Once).Do(func() {
		w.callAdminWithRetries(ctx, "account "+account, func(ctx context.Context, admin rationv1.AdminServiceClient) error {
			return getError(admin.SetAccount(ctx, &rationv1.SetAccountRequest{Account: account, Plan: new("prepaid")}))
		})
	})
	for n := range creditsPerTeam {
		grant := &rationv1.GrantRequest{
			Counter: &rationv1.Counter{Limit: "team", Labels: map[string]string{"team": account}}, Amount: w.getPart(),
			RequestId: fmt.Sprint("payment ", team, "-", n), Expiry: &rationv1.GrantRequest_NeverExpires{NeverExpires: true},
		}
		w.callAdminWithRetries(ctx, grant.GetRequestId(), func(ctx context.Context, admin rationv1.AdminServiceClient) error {
			return getError(admin.Grant(ctx, grant))
		})
	}
}

// correctCharge lowers the charge of a settled request, and then repeats its Settle.
func (w *worker) correctCharge(ctx context.Context, r *request) {
	charge := 1 + w.random.Int64N(r.charge)
	r.corrected = w.callAdminWithRetries(ctx, r.id, func(ctx context.Context, admin rationv1.AdminServiceClient) error {
		return getError(admin.Correct(ctx, &rationv1.CorrectRequest{
			ReservationId: r.reservationID, RequestId: "correction", Reason: "recounted",
			Change: &rationv1.CorrectRequest_Usage{Usage: &rationv1.Usage{Tokens: charge}},
		}))
	})
	w.callWithRetries(ctx, r, func(c *client.Client) error { return r.close(ctx, c) })
	r.correction = charge - r.charge
}

// checkCredits checks that each account was granted each credit once, and that its credits have paid
// for exactly what its counter has beyond the plan.
func (in *injector) checkCredits(v violationsByKind, requests []*request) {
	ctx, conn := in.t.Context(), in.connect()
	defer conn.Close(ctx)
	missing := map[string]bool{}
	for _, r := range requests {
		if in.isAccount(r.team) {
			missing[strconv.Itoa(r.team)] = true
		}
	}
	var (
		team                     string
		total, amount, allocated int64
	)
	rows, _ := conn.Query(ctx, `
		SELECT subject, (u.used + u.reserved)::bigint, sum(c.amount)::bigint, sum(c.allocated)::bigint
		FROM ration.usage AS u JOIN ration.credit_balances AS c USING (subject) WHERE u.limit_name = 'team' GROUP BY 1, 2`)
	_, err := pgx.ForEachRow(rows, []any{&team, &total, &amount, &allocated}, func() error {
		if delete(missing, team); amount != creditsPerTeam*in.getPart() || allocated != min(amount, max(0, total-in.getPart())) {
			v.add(wrongCredit, "team %s has a total of %d, and its credits of %d have paid for %d", team, total, amount, allocated)
		}
		return nil
	})
	in.requireNoError(err)
	for team := range missing {
		v.add(wrongCredit, "team %s has no credit", team)
	}
}

func TestControlWithoutThePreconditionsOfCreditFails(t *testing.T) {
	if !isLongRun {
		t.Skip("`make faults` runs it")
	}
	in := newInjector(t, creditWorkload, 16)
	in.patchFunction("write_batch", "c.allocations IS NOT DISTINCT FROM parsed.allocations", "true")
	in.patchFunction("write_batch", "c.used + c.reserved >= d.floor", "true")
	in.assertViolationsAreFound(func() { in.waitForResponses(1000, nil) }, wrongCredit, auditFailed)
}
