package quota

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
)

// This file connects package credit to the calls. Each change to a counter's total is allocated,
// and the event that made the change records the allocations.

// Allocation is what one event took from a source for one counter, or released to it.
type Allocation struct {
	counter.Key
	credit.Allocation
}

// CreditBalance is one usable credit in a [Status].
type CreditBalance struct {
	ID      string
	Balance int64
	Until   dbtime.Time // zero for never

	source credit.Source
}

// walletPeriod is one second before the Unix epoch, at which no window starts.
const walletPeriod = dbtime.Time(-time.Second / time.Microsecond)

// GetWalletKey returns the key by which the history refers to the credits of a counter's
// subject. In a [Hold] with that key, Slot is the credit's [credit.Source].
func GetWalletKey(key counter.Key) counter.Key {
	key.Period = walletPeriod
	return key
}

// IsWalletKey reports whether key is a result of [GetWalletKey].
func IsWalletKey(key counter.Key) bool { return key.Period == walletPeriod }

// GetCreditHold returns the hold with which the grant r made a credit.
func (r *Reservation) GetCreditHold() (_ Hold, isCredit bool) {
	if holds := r.PricesAndHolds.Holds; len(holds) == 1 && IsWalletKey(holds[0].Key) {
		return holds[0], true
	}
	return Hold{}, false
}

// neverKeyword is the argument "until" of a credit that does not expire.
const neverKeyword = "never"

// FormatUntil returns the argument "until" that the event of a credit's grant has.
func FormatUntil(until dbtime.Time) string {
	if until == 0 {
		return neverKeyword
	}
	return until.ToStd().UTC().Format(time.RFC3339Nano)
}

// ParseUntil is the inverse of [FormatUntil].
func ParseUntil(text string) (dbtime.Time, error) {
	if text == neverKeyword {
		return 0, nil
	}
	until, err := time.Parse(time.RFC3339Nano, text)
	return dbtime.FromStd(until), err
}

// shareWallets gives all the windows of a subject the wallet of the earliest, which has every
// credit that the others do.
func (b *Batch) shareWallets() {
	var earliest map[counter.Key]*counter.Counter
	for _, c := range b.Counters {
		if c.Wallet == nil {
			continue
		}
		if c.Wallet.Now = b.now; earliest == nil {
			earliest = map[counter.Key]*counter.Counter{}
		}
		for usable := range c.Wallet.ListUsable() { // b.now may be an estimate.
			b.validity.End = min(b.validity.End, cmp.Or(usable.Until, math.MaxInt64))
		}
		if other := earliest[GetWalletKey(c.Key)]; other == nil || c.Period < other.Period {
			earliest[GetWalletKey(c.Key)] = c
		}
	}
	for i := 0; earliest != nil && i < len(b.Counters); i++ {
		if owner := earliest[GetWalletKey(b.Counters[i].Key)]; owner != nil {
			b.Counters[i].Wallet = owner.Wallet
		}
	}
}

// getOrCreateWallet returns the wallet of c, which all the windows of its subject share.
func (b *Batch) getOrCreateWallet(c *counter.Counter) *credit.Wallet {
	if c.Wallet == nil {
		c.Wallet = new(credit.Wallet)
		b.shareWallets()
	}
	return c.Wallet
}

// allocateChange follows a change of the total of c by delta. If c is not a current window of the
// call, its maximum is the one that is stored.
func (b *Batch) allocateChange(c *counter.Counter, delta int64) {
	if !c.Spec.AcceptsCredit || delta <= 0 && !c.HasAllocations() {
		return
	}
	maximum := c.GetMax()
	if index := slices.IndexFunc(b.callTargets, func(t target) bool { return t.Counter == c }); index >= 0 {
		maximum = b.callTargets[index].max
	}
	b.recordMoves(c, c.AllocateChange(b.moves[:0], delta, maximum))
	if c.Wallet != nil && len(b.moves) > 0 && c.Period != 0 && c.PeriodEnd < b.now.Add(maxCommitDelay) {
		c.Wallet.HasLateChange = true
	}
}

// maxCommitDelay is how soon before the end of its window a change may be stored after that.
const maxCommitDelay = 10 * time.Second

// addUnread adds what the counter c had beyond what was read. The latest allocation has paid for it.
func (s *Status) addUnread(c *counter.Counter) {
	unread := c.GetUnreadAmounts()
	s.Used, s.Reserved = s.Used+unread.Used, s.Reserved+unread.Reserved
	for i := range s.Credits {
		if balance := &s.Credits[i]; balance.source == c.PeekAllocations().GetTop().Source {
			balance.Balance -= unread.Sum()
		}
	}
}

// recordMoves keeps moves for the next call of [Batch.takeAllocations].
func (b *Batch) recordMoves(c *counter.Counter, moves []credit.Allocation) {
	for _, move := range moves {
		b.allocations = append(b.allocations, Allocation{c.Key, move})
	}
	b.moves = moves
}

// takeAllocations returns the allocations that no event has yet.
func (b *Batch) takeAllocations() (allocations []Allocation) {
	allocations, b.allocations = b.allocations, nil
	return allocations
}

// grantCredit adds a credit to the target's wallet.
func (b *Batch) grantCredit(call *Call, t *target) ([]Hold, error) {
	switch {
	case !t.Spec.AcceptsCredit:
		return nil, NewInvalidFieldError("until", fmt.Sprintf(
			"does not apply to the window %q: credit needs a lifetime limit, or a calendar or billing one of a day or longer", t.Spec.WindowText))
	case call.Until != 0 && call.Until <= b.now:
		return nil, NewInvalidFieldError("until", "has passed: give a time in the future")
	case len(listCreditBalances(t.Wallet)) >= credit.MaxUsable:
		return nil, &Error{Precondition, "TOO_MANY_CREDITS", fmt.Sprintf(
			"the counter has %d credits with a balance: revoke some, and grant their sum as one", credit.MaxUsable)}
	case t.Wallet.SumBalances() > counter.MaxGranted-call.Amount:
		return nil, errGrantTooLarge
	}
	wallet := b.getOrCreateWallet(t.Counter)
	state := t.EditState()
	state.AlertedMax = min(state.AlertedMax, t.AddGranted(t.max)) // Some credit may have expired since an alert.
	grant := wallet.AddCredit(call.RequestID, call.Amount, call.Until)
	b.recordMoves(t.Counter, t.GrantCredit(b.moves[:0], grant))
	return []Hold{{GetWalletKey(t.Key), dbtime.Time(grant.Source), call.Amount}}, nil
}

// decideRevoke takes the balance of the credit that grant made. It is that grant's second event.
func (b *Batch) decideRevoke(call *Call, grant *Reservation, targets []target, result *Result) error {
	spec, subject, err := b.rules.FindCounter(call.Limit, call.User, call.Labels)
	if err != nil {
		return err
	}
	if grant == nil || spec.FoldSubject(grant.Labels["subject"]) != subject {
		return &Error{NotFound, "CREDIT_NOT_FOUND", fmt.Sprintf("id %q names no grant on this counter: see `ration usage`", call.RequestID)}
	}
	hold, isCredit := grant.GetCreditHold()
	if !isCredit {
		return &Error{Precondition, "NOT_CREDIT", fmt.Sprintf(
			"id %q names an adjustment or a grant that ends with its window, and only credit can be revoked", call.RequestID)}
	}
	t := &targets[0]
	if selectOperatorMax(call, t, b.now); grant.EventCount > 1 {
		return nil // The call is a duplicate.
	}
	t.EditState() // The write then checks that no call has changed the balance.
	t.SetMax(t.max)
	result.Amount = b.getOrCreateWallet(t.Counter).RevokeCredit(credit.Source(hold.Slot))
	arguments := map[string]string{"limit": spec.Name, "subject": subject, "amount": spec.Unit.FormatAmount(result.Amount)}
	b.appendEvent(grant, &Event{Kind: EventRevoke, Actor: call.Actor, Origin: call.newOperatorOrigin(call.User, arguments)})
	return nil
}

func listCreditBalances(wallet *credit.Wallet) (balances []CreditBalance) {
	for c := range wallet.ListUsable() {
		balances = append(balances, CreditBalance{c.ID, c.GetBalance(wallet.Now), c.Until, c.Source})
	}
	return balances
}
