package alert

import (
	"errors"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	"github.com/ration/ration/internal/store"
)

// The handling of failures follows "Delivery success and failure" in the Standard Webhooks specification.
const (
	minRetryDelay = time.Second
	maxRetryDelay = 10 * time.Minute
	// maxRetryDuration is how long after its first attempt an alert is still retried.
	maxRetryDuration = 72 * time.Hour
	maxRetryAfter    = 24 * time.Hour
	// maxThrottleDelay applies without Retry-After, so that one alert's backoff cannot block the others.
	maxThrottleDelay = time.Minute
)

// postResult is the outcome of one HTTP request.
type postResult struct {
	failure    string        // empty if the alert was delivered
	statusCode int           // zero if there was no response
	retryAfter time.Duration // zero if the response had no valid Retry-After
}

// scheduleRetry returns the record of a post of a, and how long every other post must be delayed.
func scheduleRetry(a store.Alert, result postResult) (post store.Post, throttleDelay time.Duration) {
	post = store.Post{ID: a.ID, Failure: result.failure}
	if result.failure == "" || result.statusCode == http.StatusGone {
		return post, 0
	}
	delay := min(minRetryDelay<<min(a.Attempts-1, 20), maxRetryDelay)
	delay += rand.N(delay / 20) //nolint:gosec // Jitter is no secret.
	if a.RetryDuration < maxRetryDuration {
		post.RetryIn = max(delay, result.retryAfter)
	}
	switch code := result.statusCode; {
	case result.retryAfter > 0:
		throttleDelay = result.retryAfter
	case code == http.StatusTooManyRequests, code == http.StatusBadGateway, code == http.StatusGatewayTimeout:
		throttleDelay = min(delay, maxThrottleDelay)
	}
	return post, throttleDelay
}

// parseRetryAfter reads a number of seconds or an HTTP date, up to maxRetryAfter. It returns
// zero for an invalid value or a date that has passed.
func parseRetryAfter(value string) time.Duration {
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return min(time.Duration(seconds)*time.Second, maxRetryAfter) //nolint:gosec // seconds has 32 bits.
	}
	if date, err := http.ParseTime(value); err == nil {
		return min(max(time.Until(date), 0), maxRetryAfter)
	}
	return 0
}
