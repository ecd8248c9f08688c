package credit

import (
	"cmp"
	"iter"
	"math"
	"slices"

	"github.com/ration/ration/internal/dbtime"
)

// MaxUsable is how many credits with a balance a wallet accepts, since each status lists them all.
const MaxUsable = 100

// Credit is a grant that outlives the window. Expiry and revocation change no amount: they
// make the balance unusable, and with it whatever is released to the credit later.
type Credit struct {
	Source    Source
	ID        string      // the request id of the grant
	Until     dbtime.Time // zero for never
	Amount    int64
	Allocated int64 // by all the windows together
	IsRevoked bool

	isNew           bool
	loadedAllocated int64
	wasRevoked      bool
}

// GetBalance returns what can be taken from c at the time now.
func (c *Credit) GetBalance(now dbtime.Time) int64 {
	if c.IsRevoked || c.Until != 0 && c.Until <= now {
		return 0
	}
	return max(0, c.Amount-c.Allocated)
}

// Wallet is the credits of one limit and subject. It need not have those that had ended before
// its windows began. A nil Wallet is empty, except that nothing can be added to it.
type Wallet struct {
	Now dbtime.Time // by which credits expire
	// HasLateChange is set by the caller if a window that has ended has taken or released credit.
	HasLateChange bool
	credits       []Credit // soonest expiry first
}

// LoadCredit adds a stored credit.
func (w *Wallet) LoadCredit(c Credit) {
	c.isNew, c.loadedAllocated, c.wasRevoked = false, c.Allocated, c.IsRevoked
	w.insertCredit(c)
}

func (w *Wallet) insertCredit(c Credit) *Credit {
	index, _ := slices.BinarySearchFunc(w.credits, c, func(a, b Credit) int {
		return cmp.Or(cmp.Compare(cmp.Or(a.Until, math.MaxInt64), cmp.Or(b.Until, math.MaxInt64)), cmp.Compare(a.Source, b.Source))
	})
	w.credits = slices.Insert(w.credits, index, c)
	return &w.credits[index]
}

// AddCredit adds a new credit, and returns it. The result is valid until the next one is added.
func (w *Wallet) AddCredit(id string, amount int64, until dbtime.Time) *Credit {
	source := max(Source(w.Now), Overage+1)
	for _, c := range w.credits {
		source = max(source, c.Source+1)
	}
	return w.insertCredit(Credit{Source: source, ID: id, Until: until, Amount: amount, isNew: true})
}

// RevokeCredit makes a credit unusable, and returns the balance that it had.
func (w *Wallet) RevokeCredit(source Source) (balance int64) {
	c := w.findCredit(source)
	if c == nil { // It had ended, but an earlier window could still release an amount to it.
		c = w.insertCredit(Credit{Source: source})
	}
	balance, c.IsRevoked = c.GetBalance(w.Now), true
	return balance
}

// ListUsable yields the credits that have a balance, in the order in which they are spent.
func (w *Wallet) ListUsable() iter.Seq[*Credit] {
	return func(yield func(*Credit) bool) {
		for i := 0; w != nil && i < len(w.credits); i++ {
			if c := &w.credits[i]; c.GetBalance(w.Now) > 0 && !yield(c) {
				return
			}
		}
	}
}

// SumBalances returns what can be taken from the wallet.
func (w *Wallet) SumBalances() (sum int64) {
	for c := range w.ListUsable() {
		sum = addSaturating(sum, c.Amount-c.Allocated)
	}
	return sum
}

func (w *Wallet) findCredit(source Source) *Credit {
	for i := 0; w != nil && i < len(w.credits); i++ {
		if w.credits[i].Source == source {
			return &w.credits[i]
		}
	}
	return nil
}

// releaseAmount returns amount to a source, and reports how much that took. It is less than amount
// only if someone has edited the rows, which must not create credit.
func (w *Wallet) releaseAmount(source Source, amount int64) int64 {
	if !source.IsCredit() {
		return amount
	}
	c := w.findCredit(source)
	if c == nil {
		return 0
	}
	amount = min(amount, c.Allocated)
	c.Allocated -= amount
	return amount
}

// ListCredits returns every credit, soonest expiry first. The caller must not change them.
func (w *Wallet) ListCredits() []Credit {
	if w == nil {
		return nil
	}
	return w.credits
}

// ComputeChecksum summarizes the credits as they were loaded. ration.write_batch computes the same.
func (w *Wallet) ComputeChecksum() (checksum int64) {
	for _, c := range w.ListCredits() {
		if c.wasRevoked {
			checksum ^= -int64(c.Source)
		} else {
			checksum ^= int64(c.Source) + c.Amount - c.loadedAllocated
		}
	}
	return checksum
}

// Write is the change to one stored credit.
type Write struct {
	*Credit
	IsNew bool
	// Delta is added to the stored Allocated. If it is positive, the credit must still have that
	// balance and must not have been revoked.
	Delta int64
	// IsUnpredictable means that the current window's counter does not show the change, so other
	// replicas must check what they assume about the wallet.
	IsUnpredictable bool
}

// ListWrites yields a Write for each credit that has changed since it was loaded.
func (w *Wallet) ListWrites() iter.Seq[Write] {
	return func(yield func(Write) bool) {
		for i := range w.credits {
			c := &w.credits[i]
			isByOperator := c.isNew || c.IsRevoked != c.wasRevoked
			write := Write{c, c.isNew, c.Allocated - c.loadedAllocated, isByOperator || w.HasLateChange}
			if (isByOperator || write.Delta != 0) && !yield(write) {
				return
			}
		}
	}
}
