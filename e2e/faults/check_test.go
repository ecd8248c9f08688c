//go:build linux

package faults

import (
	"fmt"

	"github.com/jackc/pgx/v5"
)

// violation is a guarantee that did not hold.
type violation struct {
	kind   string
	detail string
}

const (
	lostCall        = "an acknowledged call is not in the ledger"
	unexpectedRow   = "the ledger has a request that was not granted"
	wrongCounter    = "a counter is not the sum of its calls"
	wrongCredit     = "a credit was granted or spent twice, or lost"
	overLimit       = "more was granted than the limit"
	notLinearizable = "the history is not linearizable"
	unexpectedError = "a call got an unexpected error"
	auditFailed     = "the audit failed"
	deadlocked      = "Postgres found a deadlock"
)

// violationsByKind maps each kind of violation to the details of its cases.
type violationsByKind map[string][]string

func (v violationsByKind) add(kind, format string, args ...any) {
	v[kind] = append(v[kind], fmt.Sprintf(format, args...))
}

// ledgerRow is a row of ration.ledger.
type ledgerRow struct {
	reservation, user, state string
	charge                   int64 // the estimate, while it is open
}

// findViolations is compareWithRows, and also searches the primary's log for deadlocks.
func (in *injector) findViolations() violationsByKind {
	v := in.compareWithRows()
	if in.drainLog(); in.deadlockCount > 0 {
		v.add(deadlocked, "%d times", in.deadlockCount)
	}
	return v
}

// compareWithRows compares every response that the workers received with the rows in Postgres.
func (in *injector) compareWithRows() violationsByKind {
	v := violationsByKind{}
	for _, w := range in.workers {
		for _, p := range w.violations {
			v.add(p.kind, "%s", p.detail)
		}
	}
	ledger, counters := in.readRows(v)
	requests := in.listRequests()
	grantedLate := checkLedger(v, requests, ledger)
	in.checkCounters(v, requests, grantedLate, counters)
	in.checkCredits(v, requests)
	checkLinearizability(v, in.newModel(), requests, grantedLate, in.unreplicated)
	if err := in.runRation("audit"); err != nil {
		v.add(auditFailed, "%v", err)
	}
	return v
}

// readRows returns the ledger by request id, and used + reserved by limit and subject.
func (in *injector) readRows(v violationsByKind) (ledger map[string]ledgerRow, counters map[[2]string]int64) {
	ctx, conn := in.t.Context(), in.connect()
	defer conn.Close(ctx)
	// Both queries use one snapshot, because an expiry can change the totals.
	_, err := conn.Exec(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ")
	in.requireNoError(err)
	ledger, counters = map[string]ledgerRow{}, map[[2]string]int64{}
	var (
		id    string
		row   ledgerRow
		key   [2]string
		total int64
	)
	rows, _ := conn.Query(ctx, "SELECT request_id, reservation_id::text, user_id, state, coalesce(tokens, estimated_tokens) FROM ration.ledger")
	_, err = pgx.ForEachRow(rows, []any{&id, &row.reservation, &row.user, &row.state, &row.charge}, func() error {
		if _, twice := ledger[id]; twice {
			v.add(unexpectedRow, "request %s is in the ledger twice", id)
		}
		ledger[id] = row
		return nil
	})
	in.requireNoError(err)
	rows, _ = conn.Query(ctx, "SELECT limit_name, subject, (used + reserved)::bigint FROM ration.usage")
	_, err = pgx.ForEachRow(rows, []any{&key[0], &key[1], &total}, func() error {
		counters[key] = total
		return nil
	})
	in.requireNoError(err)
	return ledger, counters
}

// getFinalAmount returns what a request that took effect adds to each of its counters in the end.
func (r *request) getFinalAmount() int64 {
	if r.state == "" && !r.isReleased {
		return r.estimate // held, or charged at its expiry
	}
	return r.charge + r.correction
}

// checkLedger compares requests with ledger. It returns the requests that were denied, but granted
// to an attempt whose response was lost. The API allows that, since a denied id may be retried.
func checkLedger(v violationsByKind, requests []*request, ledger map[string]ledgerRow) (grantedLate map[*request]bool) {
	grantedLate = map[*request]bool{}
	for _, r := range requests {
		row, found := ledger[r.id]
		delete(ledger, r.id)
		switch {
		case !r.granted && !found:
			continue
		case !r.granted && !r.hasFailedAttempt:
			v.add(unexpectedRow, "%+v was denied, but the ledger has %+v", *r, row)
			continue
		case !r.granted:
			grantedLate[r] = true
		}
		r.isReleased = r.reservationID == "" && r.hasFailedAttempt && row.state == "expired" && row.charge == 0
		sameState := row.state == r.state || r.state == "" && (row.state == "open" || row.state == "expired")
		if !sameState || row.charge != r.getFinalAmount() || row.user != formatUser(r.team, r.user) || r.reservationID != "" && row.reservation != r.reservationID {
			v.add(lostCall, "%+v is in the ledger as %+v", *r, row)
		}
	}
	for id, row := range ledger {
		v.add(unexpectedRow, "request %s was never made: %+v", id, row)
	}
	return grantedLate
}

func (w workload) checkCounters(v violationsByKind, requests []*request, grantedLate map[*request]bool, counters map[[2]string]int64) {
	sums, granted := map[[2]string]int64{}, map[[2]string]int64{}
	for _, r := range requests {
		if !r.granted && !grantedLate[r] {
			continue
		}
		for _, key := range [...][2]string{{"user", formatUser(r.team, r.user)}, {"team", fmt.Sprint(r.team)}, {"all", ""}} {
			if sums[key] += r.getFinalAmount(); !r.isRecord {
				granted[key] += r.getFinalAmount()
			}
		}
	}
	for key := range counters {
		sums[key] += 0
	}
	maxima := map[string]int64{"user": w.userMax, "team": w.teamMax}
	for key, sum := range sums {
		if counters[key] != sum {
			v.add(wrongCounter, "%v has %d, expected %d", key, counters[key], sum)
		}
		if maximum, limited := maxima[key[0]]; limited && granted[key] > maximum {
			v.add(overLimit, "%v was granted %d", key, granted[key])
		}
	}
}
