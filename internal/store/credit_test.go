package store_test

import (
	"errors"
	"testing"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// Each user has an allowance of 100 and a credit of 50. The concurrent call commits between
// the decision and the write of the other.
func TestWriteChecksThePreconditionsOfCredit(t *testing.T) {
	t.Parallel()
	s := rationtest.New(t, pgtest.NewDatabase(t), formatPolicy("day"))
	reserve := func(tokens int64) *quota.Call { return newReserve("", "", tokens) }
	refund := func(requestID string) *quota.Call { return &quota.Call{Op: quota.Refund, RequestID: requestID} }
	yesterday := &quota.Call{Op: quota.Record, HasUsage: true, Usage: quota.Usage{Unsplit: 135}, OccurredAt: dbtime.FromStd(s.Now().AddDate(0, 0, -1))}
	for user, c := range map[string]struct {
		holds                []int64 // with the request ids a, b and c
		call, concurrentCall *quota.Call
		expected             error
		expectedAllocated    string
	}{
		"both spend the credit":           {[]int64{110}, reserve(20), reserve(20), nil, "50"},
		"only one fits":                   {[]int64{110}, reserve(21), reserve(20), store.ErrConflict, "30"},
		"both release to the credit":      {[]int64{110, 5, 5}, refund("b"), refund("c"), nil, "10"},
		"together they release more":      {[]int64{90, 15, 15}, refund("b"), refund("c"), store.ErrConflict, "5"},
		"credit is now the latest":        {[]int64{90}, refund("a"), reserve(30), store.ErrConflict, "20"},
		"another window has spent it":     {[]int64{110}, reserve(10), yesterday, store.ErrConflict, "45"},
		"it has been revoked":             {[]int64{110}, reserve(10), &quota.Call{Op: quota.Revoke, Limit: "l", RequestID: "payment"}, store.ErrConflict, "10"},
		"the allowance has been released": {[]int64{100}, reserve(10), refund("a"), store.ErrConflict, "0"},
	} {
		decide := func(call *quota.Call) (write func() error) {
			if call.User = user; call.Op == quota.Refund {
				call.ID, call.RequestID = quota.NewID(user, call.RequestID), ""
			}
			return decideBatch(t, s.Store, store.Unlocked, call)
		}
		requireNoError(t, decide(&quota.Call{Op: quota.Grant, Limit: "l", RequestID: "payment", Amount: 50, IsCredit: true})())
		for i, tokens := range c.holds {
			requireNoError(t, decide(newReserve("", "abc"[i:i+1], tokens))())
		}
		write := decide(c.call)
		requireNoError(t, decide(c.concurrentCall)())
		if err := write(); !errors.Is(err, c.expected) {
			t.Errorf("%s: got %v, expected %v", user, err, c.expected)
		}
		if got := s.Query("SELECT allocated FROM ration.credit_balances WHERE subject = $1", user); got != c.expectedAllocated {
			t.Errorf("%s: the credit has %s allocated, expected %s", user, got, c.expectedAllocated)
		}
	}
}
