package store

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Migration 019 converts the plans, models and features in stored subjects to lower case, in
// the counters, the overrides and the totals of pruned history. Rows that then have the same
// key are merged. The history is not rewritten; see [quota.Rules.FoldHolds].

const subjectCasePageSize = 2000

func migrateSubjectCase(ctx context.Context, s *Store, tx pgx.Tx) error {
	var now dbtime.Time
	if err := tx.QueryRow(ctx, s.loadSQL("clock")).Scan(&now, nil); err != nil {
		return err
	}
	rows, _ := tx.Query(ctx, s.loadSQL("subject_case_limits"))
	specs, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (spec *counter.Spec, err error) {
		var (
			name, unit, window string
			per                []string
			resetDay           int
		)
		spec = &counter.Spec{}
		if err = row.Scan(&spec.ID, &name, &per, &unit, &window, &resetDay); err == nil {
			spec.Shape, err = policy.ParseShape(name, per, unit, window, "UTC", resetDay) // no period is computed
		}
		spec.CountsMembers = spec.ID < 0
		return spec, err
	})
	if err != nil {
		return err
	}
	for _, spec := range specs {
		if !spec.IsCaseInsensitive() {
			continue
		}
		m := &subjectCaseMigration{store: s, tx: tx, spec: spec, now: now}
		if err := m.convertLimit(ctx); err != nil {
			return fmt.Errorf("limit %q: %w", spec.Name, err)
		}
	}
	return nil
}

// subjectCaseMigration converts the rows of one spec.
type subjectCaseMigration struct {
	store *Store
	tx    pgx.Tx
	spec  *counter.Spec
	now   dbtime.Time
}

// subjectChanges is one page of keys whose subjects change, as parallel arrays.
type subjectChanges struct {
	periods                  []time.Time
	oldSubjects, newSubjects []string
}

func (m *subjectCaseMigration) convertLimit(ctx context.Context) error {
	if err := m.forEachPage(ctx, "subject_case_override_keys", m.mergeOverrides); err != nil {
		return err
	}
	if err := m.forEachPage(ctx, "subject_case_pruned_keys", m.mergePrunedTotals); err != nil {
		return err
	}
	return m.forEachPage(ctx, "subject_case_counter_keys", m.mergeCounters)
}

// forEachPage reads keys in pages with the query in sql/NAME.sql, and passes convert those that change.
func (m *subjectCaseMigration) forEachPage(ctx context.Context, name string, convert func(context.Context, *subjectChanges) error) error {
	var (
		period  time.Time // with subject, the last key read
		subject string
	)
	for {
		var changes subjectChanges
		rows, _ := m.tx.Query(ctx, m.store.loadSQL(name), m.spec.ID, period, subject, subjectCasePageSize)
		tag, err := pgx.ForEachRow(rows, []any{&period, &subject}, func() error {
			if folded := m.spec.FoldSubject(subject); folded != subject {
				changes.periods = append(changes.periods, period)
				changes.oldSubjects = append(changes.oldSubjects, subject)
				changes.newSubjects = append(changes.newSubjects, folded)
			}
			return nil
		})
		if err == nil && len(changes.periods) > 0 {
			err = convert(ctx, &changes)
		}
		if err != nil || tag.RowsAffected() < subjectCasePageSize {
			return err
		}
	}
}

// mergeOverrides keeps one override for each new subject, and logs it as an event.
func (m *subjectCaseMigration) mergeOverrides(ctx context.Context, changes *subjectChanges) error {
	rows, _ := m.tx.Query(ctx, m.store.loadSQL("subject_case_merge_overrides"), m.spec.ID, changes.oldSubjects, changes.newSubjects, m.now.ToStd())
	events, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (overrideEvent, error) {
		var (
			maximum int64
			until   *time.Time
		)
		event := overrideEvent{Limit: m.spec.Name}
		err := row.Scan(&event.Subject, &maximum, &until)
		if event.Max = m.spec.Unit.FormatMaximum(maximum); until != nil {
			event.Until = until.UTC()
		}
		return event, err
	})
	if err != nil {
		return err
	}
	_, err = m.tx.Exec(ctx, m.store.loadSQL("subject_case_log_overrides"), m.now.ToStd(), events)
	return err
}

func (m *subjectCaseMigration) mergePrunedTotals(ctx context.Context, changes *subjectChanges) error {
	_, err := m.tx.Exec(ctx, m.store.loadSQL("subject_case_merge_pruned"), m.spec.ID, changes.periods, changes.oldSubjects, changes.newSubjects)
	return err
}

// mergeCounters merges the rows that share a new key into one of them, then renames what remains.
func (m *subjectCaseMigration) mergeCounters(ctx context.Context, changes *subjectChanges) error {
	rows, _ := m.tx.Query(ctx, m.store.loadSQL("subject_case_collisions"), m.spec.ID, changes.periods, changes.oldSubjects, changes.newSubjects)
	counters, err := pgx.CollectRows(rows, m.scanCounter)
	if err != nil {
		return err
	}
	sourcesByKey := map[counter.Key][]*counter.KeyedRow{}
	for _, c := range counters {
		key := counter.Key{Limit: c.Limit, Period: c.Period, Subject: m.spec.FoldSubject(c.Subject)}
		sourcesByKey[key] = append(sourcesByKey[key], c)
	}
	var (
		batch   pgx.Batch
		updates []counterUpdate
	)
	for key, sources := range sourcesByKey {
		merged := m.spec.MergeRows(sources, m.now)
		updates = append(updates, m.buildCounterUpdate(merged))
		for _, source := range sources {
			if source.Subject != merged.Subject {
				updates = append(updates, counterUpdate{Period: key.Period.ToStd(), Subject: source.Subject, Deleted: true})
			}
			// The history credits a grant to the slot of its own window, which ends before the merged one.
			if m.spec.Window.Kind == policy.FirstUse && source.Granted > 0 {
				sourceEnd, mergedEnd := m.spec.ComputeEnd(source.Period, &source.Row), m.spec.ComputeEnd(merged.Period, &merged.Row)
				if m.now < sourceEnd && sourceEnd < mergedEnd {
					batch.Queue(m.store.loadSQL("subject_case_move_grant"), key.Limit, key.Subject, sourceEnd.ToStd(), mergedEnd.ToStd(), source.Granted)
				}
			}
		}
	}
	batch.Queue(m.store.loadSQL("subject_case_merge_counters"), m.spec.ID, updates)
	batch.Queue(m.store.loadSQL("subject_case_rename_counters"), m.spec.ID, changes.periods, changes.oldSubjects, changes.newSubjects)
	return m.tx.SendBatch(ctx, &batch).Close()
}

func (m *subjectCaseMigration) scanCounter(row pgx.CollectableRow) (*counter.KeyedRow, error) {
	var (
		period         time.Time
		timeline, memo []byte
	)
	c := new(counter.KeyedRow)
	err := row.Scan(&period, &c.Subject, &c.Revision, &c.Used, &c.Reserved, &c.Max, &c.Granted, &timeline, &memo)
	c.Limit, c.Period = m.spec.ID, dbtime.FromStd(period)
	// A corrupt column must not block the upgrade. The audit reports the drift that results.
	c.Timeline, _ = unpackTimeline(timeline)
	_ = json.Unmarshal(memo, &c.State)
	return c, err
}

// counterUpdate is the merged value of a row under its old subject, or its deletion.
type counterUpdate struct {
	Period   time.Time     `json:"period"`
	Subject  string        `json:"subject"`
	Deleted  bool          `json:"deleted"`
	Used     int64         `json:"used"`
	Reserved int64         `json:"reserved"`
	Granted  int64         `json:"granted"`
	EndsAt   time.Time     `json:"ends_at,omitzero"`
	Timeline []byte        `json:"timeline,omitzero"`
	Memo     counter.State `json:"memo,omitzero"`
}

func (m *subjectCaseMigration) buildCounterUpdate(c *counter.KeyedRow) counterUpdate {
	update := counterUpdate{Period: c.Period.ToStd(), Subject: c.Subject, Used: c.Used, Reserved: c.Reserved, Granted: c.Granted, Memo: c.State}
	if m.spec.HasTimeline() {
		update.Timeline = appendTimeline(nil, &c.Timeline)
		if endsAt := m.spec.ComputeEnd(c.Period, &c.Row); endsAt != 0 {
			update.EndsAt = endsAt.ToStd()
		}
	}
	return update
}
