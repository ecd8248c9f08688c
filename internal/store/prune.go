package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
)

// After one of these errors, a transaction of a prune has changed nothing and can be retried.
var (
	// ErrLeaseHeld means that a job holds a [Lease].
	ErrLeaseHeld = errors.New("an audit, export or simulation holds a lease on the history")
	// ErrEventsChanged means that the events to delete are no longer those that were read.
	ErrEventsChanged = errors.New("the events to prune changed after they were read")
)

// runPruneTx runs f in one short transaction, unless a job holds a lease.
func (s *Store) runPruneTx(ctx context.Context, f func(pgx.Tx) error) error {
	return s.transact(ctx, func(tx pgx.Tx) error {
		var (
			batch    pgx.Batch
			isLeased bool
		)
		batch.Queue(s.loadSQL("lock_pruned"))
		batch.Queue(s.ResolveNames("DELETE FROM ration.readers WHERE until < statement_timestamp()"))
		batch.Queue(s.ResolveNames("SELECT EXISTS (SELECT FROM ration.readers)")).QueryRow(func(r pgx.Row) error { return r.Scan(&isLeased) })
		if err := tx.SendBatch(ctx, &batch).Close(); err != nil {
			return err
		}
		if isLeased {
			return ErrLeaseHeld
		}
		return f(tx)
	})
}

// BeginPrune records that the history older than before may be incomplete from now on.
func (s *Store) BeginPrune(ctx context.Context, before dbtime.Time, actor string) error {
	return s.runPruneTx(ctx, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, s.ResolveNames("UPDATE ration.pruned SET pruned_before = greatest(pruned_before, $1)"), before.ToStd()); err != nil {
			return err
		}
		return logAction(ctx, s, tx, "prune", actor, map[string]time.Time{"before": before.ToStd()})
	})
}

// PruneBatch is some history to delete, and the totals that replace it.
type PruneBatch struct {
	Before    dbtime.Time
	IDs       []quota.ID
	Locations []Location    // of every event of IDs, as they were read
	Expired   []quota.ID    // the expired ones among IDs, which can still get another event
	Totals    []PrunedTotal // no two with the same key and slot
}

// PruneHistory applies p in one transaction. It reorders p.Totals.
func (s *Store) PruneHistory(ctx context.Context, p *PruneBatch) error {
	// In this order, consecutive rows are on the same page of the index.
	slices.SortFunc(p.Totals, func(a, b PrunedTotal) int {
		return cmp.Or(cmp.Compare(a.Limit, b.Limit), cmp.Compare(a.Period, b.Period), strings.Compare(a.Subject, b.Subject))
	})
	tids := make(pgtype.FlatArray[pgtype.TID], len(p.Locations))
	for i, location := range p.Locations {
		tids[i] = pgtype.TID{BlockNumber: uint32(location >> 16), OffsetNumber: uint16(location), Valid: true}
	}
	return s.runPruneTx(ctx, func(tx pgx.Tx) error {
		var (
			batch                    pgx.Batch
			deletedIDs, correctedIDs pgtype.FlatArray[pgtype.UUID]
			remainingCount           int64
		)
		batch.Queue(s.loadSQL("force_tid_scan"))
		batch.Queue(s.loadSQL("prune_history"), tids, p.Before.ToStd()).QueryRow(func(r pgx.Row) error { return r.Scan(&deletedIDs) })
		// The delete may have waited for a late Settle or a correction, whose event only a new statement sees.
		batch.Queue(s.loadSQL("force_index_scan"))
		batch.Queue(s.ResolveNames("SELECT count(*) FROM ration.history WHERE id = ANY ($1)"), convertToUUIDs(p.Expired)).
			QueryRow(func(r pgx.Row) error { return r.Scan(&remainingCount) })
		batch.Queue(s.loadSQL("list_corrected_ids"), p.Before.ToStd()).QueryRow(func(r pgx.Row) error { return r.Scan(&correctedIDs) })
		batch.Queue(s.loadSQL("add_pruned_totals"), newPrunedTotalArgs(p.Totals))
		if err := tx.SendBatch(ctx, &batch).Close(); err != nil {
			return err
		}
		if len(deletedIDs) != len(p.Locations) || countListed(p.IDs, deletedIDs) < len(deletedIDs) ||
			remainingCount > 0 || countListed(p.IDs, correctedIDs) > 0 {
			return ErrEventsChanged
		}
		return nil
	})
}

// countListed returns how many of others are in ids.
func countListed(ids []quota.ID, others []pgtype.UUID) (count int) {
	if len(others) == 0 {
		return 0
	}
	isListed := make(map[quota.ID]bool, len(ids))
	for _, id := range ids {
		isListed[id] = true
	}
	for _, other := range others {
		if isListed[other.Bytes] {
			count++
		}
	}
	return count
}

func convertToUUIDs(ids []quota.ID) []pgtype.UUID {
	converted := make([]pgtype.UUID, len(ids))
	for i, id := range ids {
		converted[i] = pgtype.UUID{Bytes: id, Valid: true}
	}
	return converted
}

func newPrunedTotalArgs(rows []PrunedTotal) pgx.NamedArgs {
	var (
		limits               []int32
		subjects             []string
		periods, slots, ends []time.Time
		used, granted        []int64
	)
	for _, c := range rows {
		limits, subjects = append(limits, c.Limit), append(subjects, c.Subject)
		periods, slots, ends = append(periods, c.Period.ToStd()), append(slots, c.Slot.ToStd()), append(ends, c.EndsAt.ToStd())
		used, granted = append(used, c.Used), append(granted, c.Granted)
	}
	return pgx.NamedArgs{
		"limits": limits, "periods": periods, "subjects": subjects, "slots": slots, "ends": ends, "used": used, "granted": granted,
	}
}

// prunePageSize bounds the rows, and so the locks, of one PruneSums or PruneCounters.
const prunePageSize = 5000

// SumTable is a table of the sums of the charges.
type SumTable struct {
	name, timeColumn string
	IsKeptByMonth    bool
}

// SumTables keeps the hourly totals by month, because a month's total is the sum of its hours.
var SumTables = []SumTable{
	{"user_spend_by_hour", "day", false},
	{"label_spend_by_day", "day", false},
	{"user_spend_by_month", "month", true},
	{"label_spend_by_month", "month", true},
	{"total_spend_by_hour", "hour", true},
}

// PruneSums deletes the next page of the sums of the UTC days or months that had ended by before. The day
// and the month that contain that time stay whole. It starts at since, and updates it for the next page.
func (s *Store) PruneSums(ctx context.Context, table SumTable, since *time.Time, before dbtime.Time) (rows int64, hasMore bool, err error) {
	end := before.ToStd().Truncate(24 * time.Hour)
	if table.IsKeptByMonth {
		end = end.AddDate(0, 0, 1-end.Day())
	}
	err = s.runPruneStatement(ctx, false, "force_index_scan", func(tx pgx.Tx) error {
		sql := fmt.Sprintf(s.loadSQL("prune_sums"), table.name, table.timeColumn)
		return tx.QueryRow(ctx, sql, *since, end, prunePageSize).Scan(&rows, since)
	})
	return rows, rows == prunePageSize, err
}

// PruneCounters examines the next page of a limit's counters after the given key, up to the
// period endPeriod, exclusive. It deletes those that had ended by before, or with dryRun counts
// them. It returns the key to continue after, or nil.
func (s *Store) PruneCounters(ctx context.Context, after counter.Key, endPeriod, before dbtime.Time, dryRun bool) (rows int64, next *counter.Key, err error) {
	var (
		examinedCount int
		period        time.Time
		subject       string
	)
	err = s.runPruneStatement(ctx, dryRun, "force_index_scan", func(tx pgx.Tx) error {
		var allocations *string
		err := tx.QueryRow(ctx, s.loadSQL("prune_counters"),
			after.Limit, after.Period.ToStd(), after.Subject, endPeriod.ToStd(), before.ToStd(), dryRun, prunePageSize,
		).Scan(&rows, &examinedCount, &period, &subject, &allocations)
		if err == nil && allocations != nil {
			_, err = tx.Exec(ctx, s.loadSQL("keep_allocations"), *allocations)
		}
		return err
	})
	if examinedCount == prunePageSize {
		next = &counter.Key{Limit: after.Limit, Period: dbtime.FromStd(period), Subject: subject}
	}
	return rows, next, err
}

// runPruneStatement calls f after sql/PLANNER_SETTINGS.sql. A dry run does not wait for leases.
func (s *Store) runPruneStatement(ctx context.Context, dryRun bool, plannerSettings string, f func(pgx.Tx) error) error {
	run := s.runPruneTx
	if dryRun {
		run = s.transact
	}
	return run(ctx, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, s.loadSQL(plannerSettings)); err != nil {
			return err
		}
		return f(tx)
	})
}

// PrunableTable is a table whose rows are pruned independently of each other.
type PrunableTable struct {
	Name  string
	isOld string // an SQL condition, in which $1 is the cutoff time
	lock  string // for a table that others write, so that prune never waits with rows locked
}

// AccountUserSums is the table of sums whose key does not start with a time. It has few rows for its calls.
var AccountUserSums = PrunableTable{"account_spend_by_user", "last_day < ($1::timestamptz AT TIME ZONE 'UTC')::date", skipLocked}

const skipLocked = "FOR UPDATE SKIP LOCKED"

// OtherPrunableTables are read whole, because they have few rows for the calls that wrote them.
var OtherPrunableTables = []PrunableTable{
	{"pruned_totals", "ends_at <= $1", ""},
	{"actions", "at < $1", ""},
	{"overrides", "until < $1", skipLocked},
	{"alerts", "at < $1 AND logged AND post_at IS NULL", skipLocked},
	{"refusals", "last_at < $1", skipLocked},
	{"refusals_by_hour", "hour + interval '1 hour' <= $1", skipLocked},
}

// pruneBlocks is two megabytes of a table.
const pruneBlocks = 256

// PruneRows deletes the old rows in pruneBlocks blocks of a table, or with dryRun counts
// them. Start at block zero, and continue from next until that is zero again.
func (s *Store) PruneRows(ctx context.Context, table PrunableTable, block uint32, before dbtime.Time, dryRun bool) (rows int64, next uint32, err error) {
	from, to := pgtype.TID{BlockNumber: block, Valid: true}, pgtype.TID{BlockNumber: block + pruneBlocks, Valid: true}
	var nextRow pgtype.TID
	err = s.runPruneStatement(ctx, dryRun, "force_tid_scan", func(tx pgx.Tx) error {
		sql := fmt.Sprintf(s.loadSQL("prune_rows"), table.Name, table.isOld, table.lock)
		return tx.QueryRow(ctx, sql, before.ToStd(), from, to, dryRun).Scan(&rows, &nextRow)
	})
	return rows, nextRow.BlockNumber, err
}

// ClaimRetention reports whether this replica is now the one to prune up to before. It is not if
// such a prune has completed, or if another replica's claim is less than [LeaseDuration] old.
func (s *Store) ClaimRetention(ctx context.Context, before dbtime.Time) (isClaimed bool, err error) {
	err = s.transact(ctx, func(tx pgx.Tx) error {
		tag, err := tx.Exec(ctx, s.loadSQL("claim_retention"), before.ToStd(), LeaseDuration)
		isClaimed = tag.RowsAffected() > 0
		return err
	})
	return isClaimed && err == nil, err
}

// RenewRetention extends the claim of [Store.ClaimRetention].
func (s *Store) RenewRetention(ctx context.Context) error {
	return s.updateRetention(ctx, "claimed_until = statement_timestamp() + $1::interval", LeaseDuration)
}

// CompleteRetention ends the claim, and records that the prune up to before has completed.
func (s *Store) CompleteRetention(ctx context.Context, before dbtime.Time) error {
	return s.updateRetention(ctx, "claimed_until = NULL, completed_before = greatest(completed_before, $1)", before.ToStd())
}

func (s *Store) updateRetention(ctx context.Context, assignments string, value any) error {
	return s.transact(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, s.ResolveNames("UPDATE ration.pruned SET "+assignments+" WHERE ration.check_version()"), value)
		return err
	})
}
