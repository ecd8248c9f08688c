// Package retention implements `ration prune`, which deletes old history, its sums, the counters
// of ended windows, and other old rows; and `ration serve --retention`, which prunes daily.
//
// If deleted events added to a counter that is still live, the same transaction adds their
// sum to ration.pruned_totals. An audit therefore passes wherever a prune is interrupted.
package retention

import (
	"context"
	"errors"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/engine"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

const (
	// minRetention is well beyond the time for which a replica may assume that a
	// reservation is open without reading it.
	minRetention = 2 * engine.ReservationCacheTTL
	// maxClockSkew is how far the operator's clock may be ahead of the database's.
	maxClockSkew = time.Minute

	// beforeAnyPeriod is before the start of the calendar period of the Unix epoch, in any zone.
	beforeAnyPeriod = dbtime.Time(-2 * 366 * 24 * time.Hour / time.Microsecond)

	// The reports keep their sums for these periods, even if the history is pruned.
	dailySumsDays    = 92
	monthlySumsYears = 2

	leasePollInterval = 100 * time.Millisecond
)

// Options is the parameters of [Prune].
type Options struct {
	Before dbtime.Time
	DryRun bool
	Actor  string
	// DeletesRecentSums also deletes the sums that are within dailySumsDays or monthlySumsYears.
	DeletesRecentSums bool
}

// Summary is what a prune deleted, or what a dry run would delete.
type Summary struct {
	Before                            dbtime.Time
	Reservations, Counters, OtherRows int64
	KeptDamaged                       int64
}

type pruner struct {
	*scan.Job
	Summary
	isDryRun                           bool
	dailySumsBefore, monthlySumsBefore dbtime.Time
	rules                              *quota.Rules
	oldPrices                          quota.OldPrices
}

// Prune deletes what had ended by options.Before, but nothing newer than minRetention.
func Prune(ctx context.Context, runner *scan.Runner, options Options, onProgress func(scan.Progress) error) (Summary, error) {
	job, err := runner.StartJob(ctx, onProgress)
	if err != nil {
		return Summary{}, err
	}
	defer job.Close()
	rules, now, err := job.Store.LoadRules(ctx)
	switch {
	case err != nil:
		return Summary{}, err
	case options.Before == 0:
		return Summary{}, quota.NewInvalidFieldError("before", "is required: give the time before which to delete")
	case options.Before > now.Add(maxClockSkew):
		return Summary{}, quota.NewInvalidFieldError("before", "is in the future: the database's time is "+now.ToStd().Format(time.RFC3339))
	}
	p := &pruner{Job: job, Before: min(options.Before, now.Add(-minRetention)), isDryRun: options.DryRun, rules: rules, oldPrices: quota.OldPrices{}}
	p.dailySumsBefore, p.monthlySumsBefore = p.Before, p.Before
	if !options.DeletesRecentSums {
		p.dailySumsBefore = min(p.Before, dbtime.FromStd(now.ToStd().AddDate(0, 0, -dailySumsDays)))
		p.monthlySumsBefore = min(p.Before, dbtime.FromStd(now.ToStd().AddDate(-monthlySumsYears, 0, 0)))
	}
	err = p.pruneTables(options.Actor)
	return p.Summary, err
}

func (p *pruner) pruneTables(actor string) error {
	if !p.isDryRun {
		if err := p.retryWhileLeased(func() error { return p.Store.BeginPrune(p.Ctx, p.Before, actor) }); err != nil {
			return err
		}
	}
	for _, prune := range []func() error{p.pruneHistory, p.pruneSums, p.pruneCounters} {
		if err := prune(); err != nil {
			return err
		}
	}
	for _, table := range store.OtherPrunableTables {
		if err := p.pruneRows(table, p.Before); err != nil {
			return err
		}
	}
	return p.pruneRows(store.AccountUserSums, p.monthlySumsBefore)
}

// deletePages calls deletePage until it has no more, and returns the total of its row counts.
func (p *pruner) deletePages(deletePage func() (rowCount int64, hasMore bool, err error)) (totalRows int64, err error) {
	for hasMore := true; hasMore && err == nil; {
		var rowCount int64
		err = p.retryWhileLeased(func() (err error) {
			rowCount, hasMore, err = deletePage()
			return err
		})
		if err == nil {
			totalRows += rowCount
			err = p.CountRows(rowCount)
		}
	}
	return totalRows, err
}

func (p *pruner) pruneSums() error {
	if p.isDryRun {
		return nil
	}
	if err := p.BeginStage("Pruning the sums", 0); err != nil {
		return err
	}
	for _, table := range store.SumTables {
		before := p.dailySumsBefore
		if table.IsKeptByMonth {
			before = p.monthlySumsBefore
		}
		var since time.Time
		if _, err := p.deletePages(func() (int64, bool, error) { return p.Store.PruneSums(p.Ctx, table, &since, before) }); err != nil {
			return err
		}
	}
	return nil
}

// pruneCounters reads only the ended periods of a calendar limit. Any other window that ends
// has one row for each subject, and all of those are read.
func (p *pruner) pruneCounters() error {
	if err := p.BeginStage("Pruning counters", 0); err != nil {
		return err
	}
	for _, spec := range p.rules.ListSpecs() {
		endPeriod := p.Before
		if spec.Window.Kind == policy.Calendar {
			endPeriod = spec.GetFirstLivePeriod(p.Before)
		} else if !spec.HasTimeline() {
			continue
		}
		after := counter.Key{Limit: spec.ID, Period: beforeAnyPeriod}
		rowCount, err := p.deletePages(func() (int64, bool, error) {
			rowCount, next, err := p.Store.PruneCounters(p.Ctx, after, endPeriod, p.Before, p.isDryRun)
			if next != nil && err == nil {
				after = *next
			}
			return rowCount, next != nil, err
		})
		if p.Counters += rowCount; err != nil {
			return err
		}
	}
	return nil
}

func (p *pruner) pruneRows(table store.PrunableTable, before dbtime.Time) error {
	if err := p.BeginStage("Pruning "+table.Name, 0); err != nil {
		return err
	}
	var block uint32
	rowCount, err := p.deletePages(func() (int64, bool, error) {
		rowCount, next, err := p.Store.PruneRows(p.Ctx, table, block, before, p.isDryRun)
		if err == nil {
			block = next
		}
		return rowCount, next != 0, err
	})
	p.OtherRows += rowCount
	return err
}

// retryWhileLeased retries transaction until no other job's lease blocks it.
func (p *pruner) retryWhileLeased(transaction func() error) error {
	for {
		p.CountTransaction()
		if err := transaction(); !errors.Is(err, store.ErrLeaseHeld) {
			return err
		}
		if err := p.waitForLease(); err != nil {
			return err
		}
	}
}

func (p *pruner) waitForLease() error {
	if err := p.OnProgress(scan.Progress{Stage: "Waiting for an audit, export or simulation"}); err != nil {
		return err
	}
	return p.Sleep(leasePollInterval)
}
