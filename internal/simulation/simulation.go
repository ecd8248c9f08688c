// Package simulation replays the history under another policy, and counts the calls that
// the policy would have refused.
//
// It sorts the history by time (input.go), and passes each call to the code that decides
// real calls (replay.go), with the counters in memory (counters.go). Its memory use is
// proportional to the live counters and the open reservations.
package simulation

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
)

const maxTopUsers = 10

// Result is what a policy would have done to the calls of a range.
type Result struct {
	All, Refused, Failed CallCount
	ByLimit              []CallCount // the refusals of each limit, in the policy's order
	FirstFailure         string
	PrunedBefore         dbtime.Time
}

// CallCount is a number of calls, and of the users who made them.
type CallCount struct {
	Calls, Users int64
	TopUsers     []UserCalls // the users with the most calls, in descending order
}

// UserCalls is one user's part of a [CallCount].
type UserCalls struct {
	User  string
	Calls int64
}

// The outcomes that a call can have, as indexes of a []CallCount. A refusal by the limit
// with index i is firstLimitOutcome + i.
const (
	outcomeCalled = iota
	outcomeRefused
	outcomeFailed
	firstLimitOutcome
)

// SimulatePolicy replays the history under p, and counts the calls created in timeRange.
func SimulatePolicy(ctx context.Context, runner *scan.Runner, p *policy.Policy, timeRange scan.Range, onProgress func(scan.Progress) error) (*Result, error) {
	job, err := runner.StartJob(ctx, onProgress)
	if err != nil {
		return nil, err
	}
	defer job.Close()
	storedRules, _, err := job.Store.LoadRules(ctx)
	if err != nil {
		return nil, err
	}
	zoneHistory, err := job.Store.LoadZoneHistory(ctx, p.Limits)
	if err != nil {
		return nil, err
	}
	r := newReplayer(storedRules, p, zoneHistory)
	defer r.outcomes.Close()
	r.readAccounts = func(ids []string) (map[string]*account.Account, error) {
		accounts, _, err := job.Store.ReadAccounts(ctx, ids)
		return accounts, err
	}
	c := &collector{Job: job, sorter: scan.NewSorter(), timeRange: timeRange, storedRules: storedRules, onPrunedTotal: r.addPrunedTotal}
	defer c.sorter.Close()

	if err := job.RunWithLease(c.collectInputs); err != nil {
		return nil, err
	}
	err = scan.DecodeSorted(job, "Replaying", c.sorter, decodeInput, func(in *input) error {
		if in.at <= c.lastInRangeAt {
			return r.replayInput(in)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	counts, err := countOutcomes(job, r.outcomes, firstLimitOutcome+len(p.Limits))
	if err != nil {
		return nil, err
	}
	return &Result{
		All: counts[outcomeCalled], Refused: counts[outcomeRefused], Failed: counts[outcomeFailed],
		ByLimit: counts[firstLimitOutcome:], FirstFailure: r.firstFailure, PrunedBefore: c.prunedBefore,
	}, nil
}

// recordOutcomes adds the outcomes of the one call of d to r.outcomes. They are sorted by
// user, because a set of the users in memory would grow with the history.
func (r *replayer) recordOutcomes(user string, d *quota.Decision) error {
	record := packed.AppendInts(packed.AppendString(r.outcomes.NewRecord(), user), outcomeCalled)
	if d.Results[0].Denial != nil {
		record = packed.AppendInts(record, outcomeRefused)
	}
	if err := d.Results[0].Err; err != nil {
		record = packed.AppendInts(record, outcomeFailed)
		r.firstFailure = cmp.Or(r.firstFailure, err.Error())
	}
	for i := range d.Refusals {
		record = packed.AppendInts(record, int64(firstLimitOutcome+d.Refusals[i].Limit.Index))
	}
	return r.outcomes.AddRecord(record)
}

func countOutcomes(job *scan.Job, outcomes *scan.Sorter, outcomeCount int) ([]CallCount, error) {
	counts, user, callsByOutcome := make([]CallCount, outcomeCount), "", map[int64]int64{}
	flushUser := func() {
		for outcome, calls := range callsByOutcome {
			counts[outcome].addUser(UserCalls{user, calls})
		}
		clear(callsByOutcome)
	}
	err := job.ReadSorted("Counting", outcomes, func(d *packed.Decoder) error {
		if nextUser := d.ReadString(); nextUser != user {
			flushUser()
			user = nextUser
		}
		for len(d.Rest) > 0 {
			callsByOutcome[d.ReadInt()]++
		}
		return nil
	})
	flushUser()
	return counts, err
}

func (c *CallCount) addUser(u UserCalls) {
	c.Calls += u.Calls
	c.Users++
	index, _ := slices.BinarySearchFunc(c.TopUsers, u, func(a, b UserCalls) int {
		return cmp.Or(cmp.Compare(b.Calls, a.Calls), strings.Compare(a.User, b.User))
	})
	if index < maxTopUsers {
		c.TopUsers = slices.Insert(c.TopUsers[:min(len(c.TopUsers), maxTopUsers-1)], index, u)
	}
}
