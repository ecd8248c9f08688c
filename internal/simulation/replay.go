package simulation

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// replayer replaces the engine and the store: it keeps their state in memory.
type replayer struct {
	rules *quota.Rules
	// unchangedSpecs has, by name, the limits with the same shape as the stored limit of
	// that name. Only those take its overrides, grants, adjustments and pruned totals.
	unchangedSpecs map[string]*counter.Spec

	counters  counterTable
	overrides map[counter.Key]*counter.Override
	wallets   map[counter.Key]*credit.Wallet
	// accounts has the present settings of those that calls have named, which readAccounts returns.
	accounts     map[string]*account.Account
	readAccounts func(ids []string) (map[string]*account.Account, error)
	// reservations has those with inputs still to come. The value is nil for a refused one.
	reservations map[quota.ID]*quota.Reservation

	batch             *quota.Batch                    // of the current call
	batchReservations map[quota.ID]*quota.Reservation // those that the call names
	batchRows         []*compactRow                   // parallel to batch.Counters; nil for a new counter

	outcomes     *scan.Sorter
	firstFailure string
}

func newReplayer(storedRules *quota.Rules, p *policy.Policy, zoneHistory policy.ZoneHistory) *replayer {
	storedSpecs, firstNewID := map[string]*counter.Spec{}, int32(1)
	for _, spec := range storedRules.ListSpecs() {
		if !spec.CountsMembers {
			storedSpecs[spec.Name], firstNewID = spec, spec.ID+1
		}
	}
	shapes := map[int32]policy.Shape{}
	for i, l := range p.Limits {
		if spec := storedSpecs[l.Name]; spec != nil && l.CheckUnchanged(spec.Shape) == nil {
			shapes[spec.ID] = l.Shape
		} else {
			shapes[firstNewID+int32(i)] = l.Shape
		}
	}
	zoneHistory.ResolveWindows(shapes)
	r := &replayer{
		rules: quota.NewRules(0, p, shapes, nil), unchangedSpecs: map[string]*counter.Spec{},
		counters: counterTable{rows: map[counter.Key]*compactRow{}}, overrides: map[counter.Key]*counter.Override{},
		wallets: map[counter.Key]*credit.Wallet{}, accounts: map[string]*account.Account{},
		reservations: map[quota.ID]*quota.Reservation{}, batchReservations: map[quota.ID]*quota.Reservation{}, outcomes: scan.NewSorter(),
	}
	for _, l := range p.Limits {
		if spec := r.rules.GetSpec(l); spec.ID < firstNewID {
			r.unchangedSpecs[l.Name] = spec
		}
	}
	return r
}

// addPrunedTotal adds total to the initial value of its counter.
func (r *replayer) addPrunedTotal(total store.PrunedTotal) {
	if spec := r.rules.FindSpec(total.Limit); spec == nil || r.unchangedSpecs[spec.Name] == nil || spec.AcceptsCredit && total.Slot != 0 {
		return
	}
	stored := r.counters.rows[total.Key]
	row := stored.expandRow()
	row.Used, row.Granted = row.Used+total.Used, row.Granted+total.Granted
	if total.Slot != 0 {
		slots := row.Timeline.Slots
		index, found := slices.BinarySearchFunc(slots, total.Slot, func(s counter.Slot, end dbtime.Time) int { return cmp.Compare(s.End, end) })
		if !found {
			slots = slices.Insert(slots, index, counter.Slot{End: total.Slot})
		}
		slots[index].Used += total.Used
		row.Timeline.Slots, total.EndsAt = slots, slots[len(slots)-1].End
	}
	r.counters.putRow(total.Key, stored, &row, total.EndsAt)
}

func (r *replayer) replayInput(in *input) error {
	call := &in.call
	switch {
	case in.override != nil:
		r.applyOverride(in.override)
		return nil
	case call.Op == quota.Grant || call.Op == quota.Revoke || call.Op == quota.Adjust:
		return r.replayOperatorCall(in)
	case in.isLast:
		defer delete(r.reservations, call.ID)
	}

	reservation := r.reservations[call.ID]
	if call.Op != quota.Reserve && call.Op != quota.Record {
		if reservation == nil {
			return nil
		}
		call.User = reservation.User
	}
	if call.Op == quota.Abandon { // One attempt represents all of them; see selectOp.
		call.AttemptID, reservation.PricesAndHolds.Attempts = 1, []quota.Attempt{{ID: 1}}
	}
	if parent, isKnown := r.reservations[call.Parent]; isKnown && parent == nil {
		r.reservations[call.ID] = nil // The parent was refused, so the child would not have been sent.
		return nil
	} else if call.Parent != (quota.ID{}) && (!isKnown || parent.State != quota.Open) {
		// The parent has closed, or was recorded later. It likely had the child's labels, except the model.
		call.ParentRequest = &quota.ParentRequest{Labels: maps.Clone(call.Labels)}
		delete(call.ParentRequest.Labels, quota.LabelModel)
	}
	needsCapacity := reservation == nil || call.Op == quota.Extend && isIncrease(&reservation.Estimate, &call.Usage)
	if err := r.loadAccount(call); err != nil {
		return err
	}
	decision := r.decideCall(call, in.at)
	r.reservations[call.ID] = r.batchReservations[call.ID]
	// A refused Extend does not renew the reservation, so a later one may find it expired.
	if !in.isInRange || call.Op == quota.Extend && reservation.State != quota.Open {
		return nil
	}
	if result := &decision.Results[0]; !needsCapacity && result.Denial == nil && result.Err == nil {
		return nil
	}
	return r.recordOutcomes(call.User, decision)
}

func (r *replayer) replayOperatorCall(in *input) error {
	call := &in.call
	if grant := r.reservations[call.ID]; grant != nil {
		call.User, call.Labels = grant.User, grant.Labels
		defer delete(r.reservations, call.ID)
	}
	if !r.restoreOperatorCall(call) {
		return nil
	}
	if err := r.loadAccount(call); err != nil {
		return err
	}
	if r.decideCall(call, in.at); call.Op == quota.Grant && !in.isLast {
		r.reservations[call.ID] = r.batchReservations[call.ID] // It will be revoked.
	}
	return nil
}

// loadAccount sets the account of call.
func (r *replayer) loadAccount(call *quota.Call) error {
	if call.AccountID = r.rules.GetAccountID(call, r.reservations[call.ID]); call.AccountID == "" {
		return nil
	}
	var isLoaded bool
	if call.Account, isLoaded = r.accounts[call.AccountID]; isLoaded {
		return nil
	}
	read, err := r.readAccounts([]string{call.AccountID})
	call.Account = read[call.AccountID]
	r.accounts[strings.Clone(call.AccountID)] = call.Account
	return err
}

func isIncrease(from, to *quota.Usage) bool {
	return to.SumTokens() > from.SumTokens() || to.CostGiven && to.CostNanoUSD > from.CostNanoUSD
}

// decideCall decides a batch that has only call, and stores the changed counters. The
// decision is valid until the next call.
func (r *replayer) decideCall(call *quota.Call, now dbtime.Time) *quota.Decision {
	clear(r.batchReservations)
	if r.batchReservations[call.ID] = r.reservations[call.ID]; call.Parent != (quota.ID{}) {
		r.batchReservations[call.Parent] = r.reservations[call.Parent]
	}
	if r.batch == nil {
		r.batch = quota.NewBatch(r.rules, now, []*quota.Call{call}, r.batchReservations)
	} else {
		r.batch.Calls[0] = call
		r.batch.Replan(now)
	}
	r.batchRows = r.batchRows[:0]
	for _, c := range r.batch.Counters {
		stored := r.counters.rows[c.Key]
		r.batchRows = append(r.batchRows, stored)
		c.Load(stored.expandRow())
		c.Override = r.overrides[counter.Key{Limit: c.Limit, Subject: c.Subject}]
		c.Wallet = r.wallets[quota.GetWalletKey(c.Key)]
	}
	decision := r.batch.Decide(now)
	for i, c := range r.batch.Counters {
		if !c.IsChanged() {
			continue
		}
		if c.Wallet != nil {
			r.wallets[quota.GetWalletKey(c.Key)] = c.Wallet
		}
		if row := c.BuildWrite().Row; c.Spec.Window.Kind == policy.InFlight && row.Reserved == 0 && row.State.IsZero() {
			delete(r.counters.rows, c.Key)
		} else {
			r.counters.putRow(c.Key, r.batchRows[i], row, c.ComputeEnd())
		}
	}
	r.counters.deleteEndedRows(now)
	return decision
}

func (r *replayer) applyOverride(change *store.OverrideChange) {
	spec := r.unchangedSpecs[change.Limit]
	if spec == nil {
		return
	}
	key := counter.Key{Limit: spec.ID, Subject: spec.FoldSubject(change.Subject)}
	delete(r.overrides, key)
	if maximum, err := spec.Unit.ParseMaximum(change.Max); err == nil {
		r.overrides[key] = &counter.Override{Max: maximum, Until: change.Until}
	}
}

// restoreOperatorCall completes an operator's call from its description, which the history
// stores in place of labels. It returns false if the policy has no such counter.
func (r *replayer) restoreOperatorCall(call *quota.Call) bool {
	description := call.Labels
	spec := r.unchangedSpecs[description["limit"]]
	if spec == nil {
		return false
	}
	amount, err := spec.Unit.ParseAmount(cmp.Or(description["amount"], description["used"]))
	values, isValid := spec.SplitSubject(description["subject"])
	if err != nil || !isValid {
		return false
	}
	if until, isCredit := description["until"]; isCredit {
		if call.Until, err = quota.ParseUntil(until); err != nil {
			return false
		}
		call.IsCredit = true
	}
	call.Limit, call.Amount, call.Labels = spec.Name, amount, map[string]string{}
	for i, name := range spec.Per {
		if name != "user" {
			call.Labels[name] = values[i]
		}
	}
	return true
}
