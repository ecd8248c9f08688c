package quotaheader_test

import (
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quotaheader"
)

type limits = []*rationv1.LimitStatus

func newQuota(name, window string, remaining, maximum int64, resetsIn time.Duration) *rationv1.LimitStatus {
	limit := &rationv1.LimitStatus{
		Name: name, Unit: "requests", Window: window, Visible: true,
		Max: maximum, Used: maximum - remaining, Remaining: remaining,
	}
	if resetsIn > 0 {
		limit.ResetsIn = durationpb.New(resetsIn)
	}
	return limit
}

func assertHeaders(t *testing.T, got http.Header, expected map[string]string) {
	t.Helper()
	expectedHeader := http.Header{}
	for name, value := range expected {
		expectedHeader.Set(name, value)
	}
	if !maps.EqualFunc(got, expectedHeader, slices.Equal) {
		t.Errorf("headers = %v, expected %v", got, expectedHeader)
	}
}

func TestSetHeadersWritesQuota(t *testing.T) {
	h := http.Header{}
	quotaheader.SetHeaders(h, limits{{
		Unit: "usd", Window: "rolling 24h", Visible: true, Max: 10e9, Used: 1e9, Reserved: 500_000_001,
		Remaining: 8_499_999_999, ResetsIn: durationpb.New(59*time.Second + 1),
	}}, nil)
	assertHeaders(t, h, map[string]string{
		"x-quota-limit": "10", "x-quota-used": "1.500000001", "x-quota-remaining": "8.499999999",
		"x-quota-unit": "usd", "x-quota-window": "rolling 24h", "x-quota-reset": "60",
	})

	quotaheader.SetHeaders(h, limits{newQuota("credit", "lifetime", 0, 100, 0)}, nil)
	assertHeaders(t, h, map[string]string{
		"x-quota-limit": "100", "x-quota-used": "100", "x-quota-remaining": "0",
		"x-quota-unit": "requests", "x-quota-window": "lifetime",
	})
}

func TestSetHeadersShowsOnlyVisibleQuotas(t *testing.T) {
	hidden, shadow := newQuota("hidden", "day", 0, 5, time.Hour), newQuota("shadow", "day", 0, 5, time.Hour)
	hidden.Visible, shadow.Shadow = false, true
	h := http.Header{}
	quotaheader.SetHeaders(h, limits{
		hidden, shadow,
		{Window: "day", Visible: true, Unlimited: true},
		newQuota("rate", "refill 1s", 0, 5, time.Second), newQuota("slots", "in-flight", 0, 5, 0), newQuota("size", "request", 0, 5, 0),
	}, nil)
	assertHeaders(t, h, nil)
}

func TestSetHeadersSelectsTightestQuota(t *testing.T) {
	for name, pair := range map[string]limits{
		"by fraction, not by amount": {newQuota("expected", "day", 1000, 100_000, 1), newQuota("other", "day", 1, 3, 1)},
		"past 64 bits":               {newQuota("expected", "day", 4e17, 1e18, 1), newQuota("other", "day", 4e17+1, 1e18, 1)},
		"a maximum of zero":          {newQuota("expected", "day", 0, 0, 1), newQuota("other", "day", 1, 1e6, 1)},
		"the later reset":            {newQuota("expected", "month", 0, 9, time.Hour), newQuota("other", "day", 0, 3, time.Minute)},
		"no reset is the latest":     {newQuota("expected", "lifetime", 0, 9, 0), newQuota("other", "day", 0, 3, time.Hour)},
	} {
		for _, limit := range pair {
			limit.Unit = limit.GetName() // No header has the name.
		}
		for range 2 {
			slices.Reverse(pair)
			h := http.Header{}
			quotaheader.SetHeaders(h, pair, nil)
			if got := h.Get("X-Quota-Unit"); got != "expected" {
				t.Errorf("%s: the headers are those of the limit %q", name, got)
			}
		}
	}
}

func TestDenials(t *testing.T) {
	for _, c := range []struct {
		reason     rationv1.Reason
		retryAfter time.Duration
		status     int
		expected   map[string]string
	}{
		{rationv1.Reason_REASON_RATE_LIMITED, 200 * time.Millisecond, 429, map[string]string{"x-quota-reason": "rate_limited", "retry-after": "1"}},
		{rationv1.Reason_REASON_EXHAUSTED, time.Minute, 429, map[string]string{"x-quota-reason": "exhausted", "retry-after": "60"}},
		{rationv1.Reason_REASON_EXHAUSTED, time.Minute + 1, 429, map[string]string{"x-quota-reason": "exhausted", "retry-after": "61", "x-should-retry": "false"}},
		{rationv1.Reason_REASON_NEVER_FITS, 0, 429, map[string]string{"x-quota-reason": "never_fits", "x-should-retry": "false"}},
		{rationv1.Reason_REASON_PAUSED, 0, 503, map[string]string{"x-quota-reason": "paused", "x-should-retry": "false"}},
	} {
		denial := &rationv1.Denial{Reason: c.reason, Limit: "secret-name"}
		if c.retryAfter > 0 {
			denial.RetryAfter = durationpb.New(c.retryAfter)
		}
		h := http.Header{}
		quotaheader.SetHeaders(h, nil, denial)
		assertHeaders(t, h, c.expected)
		if got := quotaheader.GetStatusCode(denial); got != c.status {
			t.Errorf("GetStatusCode(%v) = %d, expected %d", c.reason, got, c.status)
		}
	}
}
