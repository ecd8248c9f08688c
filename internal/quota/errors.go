package quota

import (
	"fmt"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
)

// Code is the class of an [Error]. The API maps it to a gRPC code.
type Code uint8

// The classes of error.
const (
	Invalid Code = iota + 1
	NotFound
	AlreadyExists
	Precondition
	Overloaded
	Unavailable
	Internal
)

// Error is the failure of a call, as its caller sees it.
type Error struct {
	Code    Code
	Reason  string // a stable identifier, such as REQUEST_ID_REUSED
	Message string // names the field and the fix
}

func (e *Error) Error() string { return e.Message }

// ErrNoPolicy is the result of every call until a policy is applied.
var ErrNoPolicy = &Error{Precondition, "NO_POLICY", "there is no policy yet: apply one with `ration policy apply`"}

var (
	errTooManyLimits = &Error{Precondition, "TOO_MANY_LIMITS", fmt.Sprintf(
		"more than %d limits apply to this call: merge limits in the policy, or narrow them with `when`", policy.MaxLimitsPerCall)}
	errUnknownLimit    = &Error{Internal, "INTERNAL", "the reservation holds a limit that is missing from the table of limits"}
	errRequestIDReused = &Error{
		AlreadyExists, "REQUEST_ID_REUSED",
		"request_id was used for a call with other labels or amounts: make a new id for each call",
	}
	errSettledWithOtherUsage = &Error{
		Precondition, "RESERVATION_SETTLED",
		"usage differs from what this reservation was settled with: charge any more with Record, under a new request_id",
	}
)

// NewInvalidFieldError reports a request field that is out of bounds. problem continues
// the sentence that field begins.
func NewInvalidFieldError(field, problem string) *Error {
	return &Error{Invalid, "INVALID_FIELD", field + " " + problem}
}

// newUndecodableError fails a call that needs a row which storage could not decode.
func newUndecodableError(cause error) *Error {
	return &Error{Internal, "INTERNAL", cause.Error() + ": see `ration audit`"}
}

func newNotFoundError(field string) *Error {
	return &Error{NotFound, "RESERVATION_NOT_FOUND", field + " names no reservation: pass the reservation_id that Reserve returned"}
}

func newNotOpenError(field string, state State) *Error {
	reason := [...]string{Expired: "RESERVATION_EXPIRED", Settled: "RESERVATION_SETTLED", Refunded: "RESERVATION_REFUNDED"}[state]
	return &Error{Precondition, reason, fmt.Sprintf("%s names a reservation that is already %s: reserve again under a new request_id", field, state)}
}

func newNoPriceError(missing MissingPrice, requestedModel string, prices *pricing.Table) *Error {
	subject, problem, addition := fmt.Sprintf("labels[\"model\"] is %q", missing.Model), "no price", "it to the policy's prices"
	if missing.Model != requestedModel {
		subject = fmt.Sprintf("estimate names the model %q", missing.Model)
	}
	if missing.Item != "" {
		subject, addition = fmt.Sprintf("estimate.item_counts has %q", missing.Item), fmt.Sprintf("it to per_item in the price of model %q", missing.Model)
	} else if prices != nil && prices.FindServedPrice(requestedModel, missing.Model) != nil {
		problem, addition = "no price for tokens", "input and output to its price"
	}
	return &Error{Precondition, "NO_PRICE", fmt.Sprintf("%s, which has %s, and a usd limit applies: add %s or send cost_nanousd", subject, problem, addition)}
}

func newUnreadablePricesError(version int32) *Error {
	return &Error{Precondition, "POLICY_UNREADABLE", fmt.Sprintf(
		"the reservation has the prices of policy version %d, which cannot be read: run the release that applied it, or send cost_nanousd", version)}
}

func newCounterFullError(spec *counter.Spec) *Error {
	return &Error{Precondition, "COUNTER_FULL", fmt.Sprintf(
		"the counter of limit %q cannot count any higher: reset it with `ration adjust`", spec.Name)}
}
