package server_test

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// The model of accounts, credit, markup and corrections has one usd limit for each account. It
// keeps an element for every nano-dollar on a counter, and shares no code with the service.

type modelAccount struct {
	plan          string
	seats, ownMax int64 // ownMax is zero if it has none
	anchor        time.Time
	credits       []*modelCredit
	windows       map[time.Time]*modelWindow
}

type modelCredit struct {
	id        string
	balance   int64
	until     time.Time
	isRevoked bool
}

// These pay for a nano-dollar as a credit does.
var modelAllowance, modelOverage = new(modelCredit), new(modelCredit)

type modelWindow struct {
	used, reserved, granted int64
	lastMax                 int64
	payers                  []*modelCredit // oldest first
}

type modelCharge struct {
	id, state      string
	account        *modelAccount
	window         *modelWindow
	markupPercent  int64
	used, reserved int64
	settledCost    int64
	expiresAt      time.Time
	corrections    map[string]int64 // the cost by request id
}

func (c *modelCharge) computePrice(cost int64) int64 { return (cost*(100+c.markupPercent) + 99) / 100 }

type creditModel struct {
	now    time.Time
	window string
}

func (a *modelAccount) getMax() int64 {
	return cmp.Or(a.ownMax, a.seats*map[string]int64{"free": 20, "pro": 90}[a.plan])
}

// findWindow returns the window that contains at, or nil if it has no row and isCreated is false.
func (m *creditModel) findWindow(a *modelAccount, at time.Time, isCreated bool) *modelWindow {
	start := map[string]time.Time{"day": at.Truncate(24 * time.Hour), "billing day": a.anchor, "billing month": a.anchor}[m.window]
	for n := 0; m.window == "billing day" && !a.anchor.AddDate(0, 0, n).After(at); n++ {
		start = a.anchor.AddDate(0, 0, n)
	}
	for n := 0; m.window == "billing month" && !a.anchor.AddDate(0, n, 0).After(at); n++ {
		start = a.anchor.AddDate(0, n, 0)
	}
	if a.windows[start] == nil && isCreated {
		a.windows[start] = &modelWindow{lastMax: a.getMax()}
	}
	return a.windows[start]
}

// meetMax returns the present window, with the account's maximum as the last that it met.
func (m *creditModel) meetMax(a *modelAccount) *modelWindow {
	w := m.findWindow(a, m.now, true)
	w.lastMax = a.getMax()
	return w
}

func (m *creditModel) listUsable(a *modelAccount) []*modelCredit {
	usable := slices.DeleteFunc(slices.Clone(a.credits), func(c *modelCredit) bool { return c.balance == 0 || c.isRevoked || !c.until.After(m.now) })
	slices.SortStableFunc(usable, func(x, y *modelCredit) int { return x.until.Compare(y.until) })
	return usable
}

// countPayers returns what the allowance and the credits pay for.
func (w *modelWindow) countPayers() (allowance, credit int64) {
	allowance = w.used + w.reserved
	for _, payer := range w.payers {
		if payer != modelAllowance {
			allowance--
		}
		if payer != modelAllowance && payer != modelOverage {
			credit++
		}
	}
	return allowance, credit
}

func (m *creditModel) computeMax(a *modelAccount, w *modelWindow) int64 {
	taken, maximum := w.countPayers()
	for _, c := range m.listUsable(a) {
		maximum += c.balance
	}
	return maximum + max(a.getMax()+w.granted, taken)
}

// setCharge changes the amounts of c, one nano-dollar at a time.
func (m *creditModel) setCharge(c *modelCharge, used, reserved int64) {
	w, maximum := c.window, c.window.lastMax
	if w == m.findWindow(c.account, m.now, false) {
		maximum = c.account.getMax()
	}
	taken, _ := w.countPayers()
	totalBefore := w.used + w.reserved
	w.used, w.reserved = max(0, w.used+used-c.used), w.reserved+reserved-c.reserved
	c.used, c.reserved = used, reserved
	for range w.used + w.reserved - totalBefore {
		payer := append(m.listUsable(c.account), modelOverage)[0]
		if taken < maximum+w.granted {
			payer, taken = modelAllowance, taken+1
		} else if payer != modelOverage {
			payer.balance--
		}
		w.payers = append(w.payers, payer)
	}
	for range min(totalBefore-w.used-w.reserved, int64(len(w.payers))) {
		if payer := w.payers[len(w.payers)-1]; payer != modelAllowance && payer != modelOverage {
			payer.balance++
		}
		w.payers = w.payers[:len(w.payers)-1]
	}
}

// coverOverage makes payer pay for up to limit of the overage, and returns how much that is.
func (w *modelWindow) coverOverage(payer *modelCredit, limit int64) (covered int64) {
	for i := range w.payers {
		if w.payers[i] == modelOverage && covered < limit {
			w.payers[i], covered = payer, covered+1
		}
	}
	return covered
}

// computeRemaining may return a negative amount.
func (m *creditModel) computeRemaining(a *modelAccount) (w *modelWindow, remaining int64) {
	w = cmp.Or(m.findWindow(a, m.now, false), new(modelWindow))
	return w, m.computeMax(a, w) - w.used - w.reserved
}

func (m *creditModel) formatStatus(a *modelAccount) string {
	w, remaining := m.computeRemaining(a)
	text := fmt.Sprintf("%d used, %d reserved, %d left", w.used, w.reserved, max(0, remaining))
	for _, c := range m.listUsable(a) {
		text += fmt.Sprintf(" %s=%d", c.id, c.balance)
	}
	return text
}
