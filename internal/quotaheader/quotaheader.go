// Package quotaheader converts limits and denials to HTTP headers and status codes, for
// both the server's HTTP API and the middleware. Headers reach end users, so they never
// contain the amounts of a limit that is hidden or in shadow mode.
package quotaheader

import (
	"cmp"
	"math"
	"math/bits"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/usd"
)

// maxRetryDelay is the longest Retry-After for which a model SDK is allowed to retry.
const maxRetryDelay = time.Minute

// quotaHeaders are in the canonical form that indexes an http.Header.
var quotaHeaders = [...]string{
	"X-Quota-Limit", "X-Quota-Used", "X-Quota-Remaining", "X-Quota-Unit", "X-Quota-Window", "X-Quota-Reset",
	"X-Quota-Display-Name", "X-Quota-Credit",
}

// SetHeaders replaces the quota headers in h with those of the tightest quota in limits.
// Unless denial is nil, it also sets the reason and the retry delay.
func SetHeaders(h http.Header, limits []*rationv1.LimitStatus, denial *rationv1.Denial) {
	for _, name := range quotaHeaders {
		delete(h, name)
	}
	if quota := findTightestQuota(limits); quota != nil {
		unit := quota.GetUnit()
		h["X-Quota-Limit"] = []string{FormatAmount(quota.GetMax(), unit)}
		h["X-Quota-Used"] = []string{FormatAmount(quota.GetUsed()+quota.GetReserved(), unit)}
		h["X-Quota-Remaining"] = []string{FormatAmount(quota.GetRemaining(), unit)}
		h["X-Quota-Unit"] = []string{unit}
		h["X-Quota-Window"] = []string{quota.GetWindow()}
		if resetsIn := quota.GetResetsIn(); resetsIn != nil {
			h["X-Quota-Reset"] = []string{strconv.FormatInt(RoundUpToSeconds(resetsIn.AsDuration()), 10)}
		}
		if name := quota.GetDisplayName(); name != "" {
			h["X-Quota-Display-Name"] = []string{url.PathEscape(name)} // A header's value must be ASCII.
		}
		var creditBalance int64
		for _, credit := range quota.GetCredits() {
			creditBalance += credit.GetRemaining()
		}
		if creditBalance > 0 {
			h["X-Quota-Credit"] = []string{FormatAmount(creditBalance, unit)}
		}
	}
	if denial == nil {
		return
	}
	SetReason(h, denial.GetReason())
	delay := denial.GetRetryAfter()
	if delay != nil {
		h["Retry-After"] = []string{strconv.FormatInt(RoundUpToSeconds(delay.AsDuration()), 10)}
	}
	if delay == nil || delay.AsDuration() > maxRetryDelay {
		h["X-Should-Retry"] = []string{"false"}
	}
}

// SetReason sets the header that says why calls are denied.
func SetReason(h http.Header, reason rationv1.Reason) {
	h["X-Quota-Reason"] = []string{FormatReason(reason)}
}

// IsVisibleQuota reports whether limit is a quota whose amounts end users may see.
// Rates, concurrency limits and limits on the size of one call are not quotas.
func IsVisibleQuota(limit *rationv1.LimitStatus) bool {
	kind, _, _ := strings.Cut(limit.GetWindow(), " ")
	return limit.GetVisible() && !limit.GetShadow() && kind != "refill" && kind != "in-flight" && kind != "request"
}

// findTightestQuota returns the visible quota with the smallest fraction of its maximum
// remaining; a tie goes to the later reset. It returns nil if no visible quota has a maximum.
func findTightestQuota(limits []*rationv1.LimitStatus) (tightest *rationv1.LimitStatus) {
	for _, limit := range limits {
		if IsVisibleQuota(limit) && !limit.GetUnlimited() && (tightest == nil || isTighter(limit, tightest)) {
			tightest = limit
		}
	}
	return tightest
}

// isTighter compares remaining/max by cross-multiplying in 128 bits, because products of
// nano-dollars overflow 64 bits.
func isTighter(a, b *rationv1.LimitStatus) bool {
	aHigh, aLow := bits.Mul64(uint64(a.GetRemaining()), uint64(max(b.GetMax(), 1)))
	bHigh, bLow := bits.Mul64(uint64(b.GetRemaining()), uint64(max(a.GetMax(), 1)))
	return cmp.Or(cmp.Compare(aHigh, bHigh), cmp.Compare(aLow, bLow), cmp.Compare(getResetDelay(b), getResetDelay(a))) < 0
}

func getResetDelay(limit *rationv1.LimitStatus) time.Duration {
	if limit.GetResetsIn() == nil {
		return math.MaxInt64
	}
	return limit.GetResetsIn().AsDuration()
}

// GetStatusCode returns the HTTP status code of the response to denial.
func GetStatusCode(denial *rationv1.Denial) int {
	if denial.GetReason() == rationv1.Reason_REASON_PAUSED {
		return http.StatusServiceUnavailable
	}
	return http.StatusTooManyRequests
}

// FormatReason returns reason as end users see it, such as "rate_limited".
func FormatReason(reason rationv1.Reason) string {
	return strings.ToLower(strings.TrimPrefix(reason.String(), "REASON_"))
}

// FormatAmount returns amount as an integer or, if unit is "usd", as exact decimal dollars.
func FormatAmount(amount int64, unit string) string {
	if unit == "usd" {
		return usd.FormatDecimal(amount)
	}
	return strconv.FormatInt(amount, 10)
}

// RoundUpToSeconds rounds up, so that a client that waits for the result does not retry early.
func RoundUpToSeconds(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return int64((d-1)/time.Second) + 1
}
