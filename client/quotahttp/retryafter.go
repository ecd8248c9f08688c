package quotahttp

import (
	"math"
	"net/http"
	"strings"
	"time"
)

// ParseRetryAfter parses the value of a Retry-After header, whole seconds or an HTTP
// date, and returns the delay from now. A date in the past is a delay of zero. It
// returns false if value has neither format.
func ParseRetryAfter(value string, now time.Time) (time.Duration, bool) {
	value = strings.TrimSpace(value)
	if value != "" && strings.Trim(value, "0123456789") == "" {
		if delay, err := time.ParseDuration(value + "s"); err == nil {
			return delay, true
		}
		return math.MaxInt64, true // The value overflows a Duration.
	}
	date, err := http.ParseTime(value)
	if err != nil {
		return 0, false
	}
	return max(date.Sub(now), 0), true
}
