package quotahttp_test

import (
	"math"
	"testing"
	"time"

	"github.com/ration/ration/client/quotahttp"
)

func TestParseRetryAfter(t *testing.T) {
	const unknown = -1
	now := time.Date(2026, time.March, 10, 12, 0, 0, 0, time.UTC)
	for value, expected := range map[string]time.Duration{
		"3600":                            time.Hour,
		" 0 ":                             0,
		"9223372037":                      math.MaxInt64,
		"99999999999999999999":            math.MaxInt64,
		"Tue, 10 Mar 2026 12:05:00 GMT":   5 * time.Minute,
		"Tuesday, 10-Mar-26 12:05:00 GMT": 5 * time.Minute,
		"Tue, 10 Mar 2026 11:00:00 GMT":   0,
		"soon":                            unknown,
		"":                                unknown,
		"-5":                              unknown,
		"1.5":                             unknown,
	} {
		if got, ok := quotahttp.ParseRetryAfter(value, now); got != max(expected, 0) || ok != (expected != unknown) {
			t.Errorf("ParseRetryAfter(%q) = %v, %v; expected %v", value, got, ok, expected)
		}
	}
}
