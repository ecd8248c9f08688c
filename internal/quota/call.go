package quota

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/pricing"
)

// Op is the operation of a call.
type Op uint8

// The operations. The service itself makes Expire calls, and operators make those after it.
const (
	Reserve Op = iota + 1
	Settle
	Refund
	Extend
	Record
	GetStatus
	GetReservation
	Abandon
	Expire
	Correct
	Grant
	Revoke
	Adjust

	// OpCount is the length of an array that is indexed by Op.
	OpCount = iota + 1
)

func (op Op) String() string {
	return [OpCount]string{
		"", "reserve", "settle", "refund", "extend", "record", "status", "get_reservation", "abandon", "expire", "correct", "grant", "revoke", "adjust",
	}[op]
}

// The labels that have a built-in meaning.
const (
	LabelPlan    = "plan"
	LabelModel   = "model"
	LabelFeature = "feature"
	LabelCaller  = "caller" // defaults to the name of the call's key

	LabelServiceTier = pricing.ServiceTierLabel
)

// The bounds of a call.
const (
	MaxTextBytes   = 256
	MaxReasonBytes = 1024
	MaxLabels      = 16
	MaxTokens      = pricing.MaxCount
	MaxCostNanoUSD = pricing.MaxCostNanoUSD
	MinTTL         = time.Second
	DefaultTTL     = 10 * time.Minute
	MaxTTL         = 7 * 24 * time.Hour
	MaxWait        = 5 * time.Minute
)

// Call is one request. Each Op reads the fields that its RPC has; quota.proto documents them.
type Call struct {
	Op             Op
	HasUsage       bool
	Overloaded     bool
	IsContinuation bool
	Actor          string // the name of the caller's key

	// ID is given for Settle, Refund, Extend, Expire and Correct. For the other operations that
	// write, [Call.Prepare] derives it.
	ID        ID
	Parent    ID
	User      string
	Labels    map[string]string
	Metadata  map[string]string
	RequestID string // Revoke: that of the grant
	AttemptID uint64
	// ParentRequest names a parent that may not be stored yet. Prepare derives Parent from it.
	ParentRequest *ParentRequest

	Usage        Usage  // the estimate, or the actual usage
	FallbackCost *int64 // in nano-dollars
	TTL          time.Duration
	Wait         time.Duration
	Latency      time.Duration
	OccurredAt   dbtime.Time

	// The wait queues set these on a Reserve whose tenant has calls waiting.
	BlockedByLimit int32 // the id of a limit at which earlier calls wait
	QueuedCount    int32 // how many other calls in that queue, or in its own, keep waiting if it does

	Limit    string      // Grant, Revoke and Adjust: the name of the limit
	Amount   int64       // Grant: the increase of the maximum. Adjust: the new value of used.
	IsCredit bool        // Grant: it outlives the window
	Until    dbtime.Time // if IsCredit; zero for never
	Reason   string      // of an operator's call, which can also be a Refund

	// The caller of [NewBatch] sets these; see [Rules.GetAccountID]. Account is nil if it has no settings.
	AccountID string
	Account   *account.Account

	// The user and labels that the rules are matched against, set by [NewBatch]. They are
	// the reservation's if the call names one, and include the default caller label.
	matchUser   string
	matchLabels map[string]string
	// storedLabels is Labels with the plan of the account, if hasAccountPlan.
	storedLabels   map[string]string
	hasAccountPlan bool
}

// Result is the answer to one call. If Err is set, the other fields are empty.
type Result struct {
	Err       error
	At        dbtime.Time // when it was decided
	ExpiresAt dbtime.Time
	TTL       time.Duration // Extend: the ttl with which it was reserved
	Limits    []Status
	Denial    *Denial
	// Reservation is set by GetReservation and Correct.
	Reservation *Reservation
	Amount      int64 // Revoke: the balance that it took
	IsDuplicate bool  // Reserve: the reservation belongs to another attempt
	IsPaused    bool  // GetStatus: a pause applies
}

// IsWaiting reports whether the result is not final: the call is to wait in the queue
// that its denial names, and be decided again.
func (r *Result) IsWaiting() bool { return r.Denial != nil && r.Denial.IsWaiting }

// namesReservation reports whether the call applies to a reservation that was made earlier.
func (c *Call) namesReservation() bool {
	return c.Op == Settle || c.Op == Refund || c.Op == Extend || c.Op == Expire || c.Op == Abandon || c.Op == GetReservation || c.Op == Correct
}

func (c *Call) isOperatorCall() bool { return c.Op == Grant || c.Op == Revoke || c.Op == Adjust }

// getCaller returns whom the rules apply to. existing is the reservation that has the call's ID, or nil.
func (c *Call) getCaller(existing *Reservation) (user string, labels map[string]string, actor string) {
	switch {
	case c.isOperatorCall():
		return c.User, c.Labels, "" // An operator names the counter by its labels alone.
	case c.usesOriginOf(existing):
		return existing.User, existing.Labels, existing.Actor
	case existing != nil:
		return c.User, c.Labels, existing.Actor
	}
	return c.User, c.Labels, c.Actor
}

// usesOriginOf reports whether the call takes its user and labels from existing, which may be nil.
func (c *Call) usesOriginOf(existing *Reservation) bool {
	return existing != nil && (c.namesReservation() || c.Op == Record && len(c.Labels) == 0)
}

// canSkipReads reports whether the call normally changes every counter that it reports,
// and stays valid if it is stored slightly later than it was decided.
func (c *Call) canSkipReads() bool {
	return (c.Op == Reserve || c.Op == Settle || c.Op == Refund || c.Op == Record) && c.Parent == ID{} && c.OccurredAt == 0
}

// getIDField returns the request field that identifies the call's reservation.
func (c *Call) getIDField() string {
	if c.namesReservation() {
		return "reservation_id"
	}
	return "request_id"
}

// GetUsageField returns the request field that Usage comes from.
func (c *Call) GetUsageField() string {
	if c.Op == Reserve || c.Op == Extend {
		return "estimate"
	}
	return "usage"
}

// Prepare validates the call and derives its ID. A call must pass it before it is put in a batch.
func (c *Call) Prepare() error {
	if err := c.checkFields(); err != nil {
		return err
	}
	switch c.Op {
	case Reserve, Record, Abandon:
		c.ID = NewID(c.User, c.RequestID)
		if c.ParentRequest != nil {
			return c.deriveParent()
		}
	case GetReservation:
		return c.prepareGetReservation()
	case Grant, Revoke, Adjust:
		// A user cannot contain NUL, so these ids never collide with a reservation's.
		c.ID = NewID("\x00"+c.Limit+"\x00"+c.User, c.RequestID)
	default:
	}
	return nil
}

func (c *Call) checkFields() error {
	if err := CheckText("user", c.User, !c.isOperatorCall() && !c.namesReservation() || c.Op == Abandon); err != nil {
		return err
	}
	if err := CheckText("request_id", c.RequestID, c.Op == Abandon); err != nil {
		return err
	}
	if err := CheckLabels(c.Labels); err != nil {
		return err
	}
	if err := checkTextMap("metadata", c.Metadata); err != nil {
		return err
	}
	if c.Op >= Correct || c.Reason != "" {
		if err := c.checkOperatorFields(); err != nil {
			return err
		}
	}
	switch {
	case c.TTL != 0 && (c.TTL < MinTTL || c.TTL > MaxTTL):
		return NewInvalidFieldError("ttl", "must be from 1 second to 7 days")
	case c.Wait < 0 || c.Wait > MaxWait:
		return NewInvalidFieldError("wait", "must be from 0 to 5 minutes")
	case c.Latency < 0:
		return NewInvalidFieldError("latency", "must not be negative")
	case c.OccurredAt < 0:
		return NewInvalidFieldError("occurred_at", "must be after 1970: leave it out to mean now")
	case c.Op == Abandon && c.AttemptID == 0:
		return NewInvalidFieldError("attempt_id", "is required: pass the attempt_id of the Reserve")
	case c.FallbackCost != nil && (*c.FallbackCost < 0 || *c.FallbackCost > MaxCostNanoUSD):
		return NewInvalidFieldError("fallback_cost_nanousd", "must be from 0 to 10^15 (1,000,000 USD)")
	case c.Op == Record && !c.HasUsage:
		return NewInvalidFieldError("usage", "is required: send an empty one to record a request of no tokens")
	}
	return c.Usage.checkBounds(c.GetUsageField())
}

func (c *Call) checkOperatorFields() error {
	switch {
	case c.Amount < 0 || c.Amount > counter.MaxGranted || c.Op == Grant && c.Amount == 0:
		return NewInvalidFieldError("amount", "is out of range: a grant is above zero, and used is zero or more")
	case c.IsCredit && c.RequestID == "":
		return NewInvalidFieldError("request_id", "is required for credit, which it names: pass the payment's id")
	case c.Op == Revoke && c.RequestID == "":
		return NewInvalidFieldError("id", "is required: pass the request_id of the grant")
	case c.Op == Correct && strings.TrimSpace(c.Reason) == "":
		return NewInvalidFieldError("reason", "is required: say why the charge changes")
	}
	return CheckReason(c.Reason)
}

// CheckReason checks the field "reason" of an operator's change, which may be empty.
func CheckReason(reason string) error {
	if problem := findProblemWithin(reason, MaxReasonBytes); problem != "" {
		return NewInvalidFieldError("reason", problem)
	}
	return nil
}

// CheckLabels checks the number of labels, and their names and values.
func CheckLabels(labels map[string]string) error { return checkTextMap("labels", labels) }

func checkTextMap(field string, entries map[string]string) error {
	if len(entries) > MaxLabels {
		return NewInvalidFieldError(field, fmt.Sprintf("has %d entries: send at most %d", len(entries), MaxLabels))
	}
	for name, value := range entries {
		if problem := findTextProblem(name, true); problem != "" {
			return NewInvalidFieldError(field, "has a name that "+problem)
		}
		if problem := findTextProblem(value, false); problem != "" {
			return NewInvalidFieldError(fmt.Sprintf("%s[%q]", field, name), problem)
		}
	}
	return nil
}

// CheckText checks that the named field is text that Postgres can store and index.
func CheckText(field, text string, isRequired bool) error {
	if problem := findTextProblem(text, isRequired); problem != "" {
		return NewInvalidFieldError(field, problem)
	}
	return nil
}

func findTextProblem(text string, isRequired bool) string {
	if text == "" && isRequired {
		return "is empty: give it a value"
	}
	return findProblemWithin(text, MaxTextBytes)
}

func findProblemWithin(text string, maxBytes int) string {
	switch {
	case len(text) > maxBytes:
		return fmt.Sprintf("has %d bytes: shorten it to at most %d", len(text), maxBytes)
	case strings.IndexByte(text, 0) >= 0:
		return "contains a NUL byte: remove it"
	case !utf8.ValidString(text):
		return "is not valid UTF-8: encode it, for example as hex"
	}
	return ""
}
