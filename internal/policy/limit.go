package policy

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/ration/ration/internal/jsonstring"
	"github.com/ration/ration/internal/usd"
	"github.com/ration/ration/internal/wildcard"
)

const (
	// Unlimited is a maximum that denies no call.
	Unlimited int64 = math.MaxInt64
	// NoTargetLatency is the [Adaptive.TargetLatency] of a limit that only overload lowers.
	NoTargetLatency time.Duration = math.MaxInt64

	unlimitedKeyword = "unlimited"
	// maxSubjectBytes keeps a subject within the 2,704 bytes of a Postgres index entry.
	maxSubjectBytes = 2048
)

// Limit is one named rule of a policy.
type Limit struct {
	Shape
	Index    int   // in Policy.Limits
	Line     int   // of the limit's name in the file
	Shadow   bool  // the limit counts usage, but denies no call
	Visible  bool  // end users may see its amounts; false for a shadow limit
	AlertAt  []int // percentages of the maximum, ascending
	Share    *Share
	Adaptive *Adaptive

	DisplayName  string // the name for end users; "" if not given
	IsPerAccount bool   // Per has the policy's account label
	IsPerSeat    bool   // an account's seats multiply the plan's maximum

	markups *markupTable // nil if not given
	when    []condition
	unless  []condition
	maximum int64 // for a plan that is not in plans
	plans   wildcard.NameTable[int64]
	burst   int64 // 0 if not given
	weights wildcard.NameTable[int64]
}

// GetAllowance returns the maximum for plan, and the result of [Limit.GetCeiling] for it.
func (l *Limit) GetAllowance(plan string) (maximum, ceiling int64) {
	maximum, listed := l.plans.GetValue(plan)
	if !listed {
		maximum = l.maximum
	}
	return maximum, l.GetCeiling(maximum)
}

// GetCeiling returns the highest amount that can be in use at once under maximum: the
// limit's burst if it has one, or else maximum. A maximum of 0 or Unlimited ignores the burst.
func (l *Limit) GetCeiling(maximum int64) int64 {
	if l.burst == 0 || maximum == 0 || maximum == Unlimited {
		return maximum
	}
	return l.burst
}

// HasPlans reports whether the maximum can depend on the caller's plan.
func (l *Limit) HasPlans() bool { return len(l.plans.Exact) > 0 }

// GetSlowestRate returns the smallest positive maximum of any plan, or 0 if there is none.
func (l *Limit) GetSlowestRate() int64 {
	slowest := l.maximum
	for _, maximum := range l.plans.Exact {
		if slowest == 0 || maximum > 0 && maximum < slowest {
			slowest = maximum
		}
	}
	return slowest
}

// GetWeight returns the number of requests that a call with feature counts as.
func (l *Limit) GetWeight(feature string) int64 {
	if weight, listed := l.weights.GetValue(feature); listed {
		return weight
	}
	return 1
}

// Adaptive lets a limit's effective maximum vary between Min and its configured maximum.
type Adaptive struct {
	Min           int64
	TargetLatency time.Duration
}

// Share divides a limit fairly among the members of a label. If `by` has two labels, the
// first divides the limit among groups, and the second divides each group's share.
type Share struct {
	GroupBy string // the first of two labels; empty if `by` has one
	By      string // the last label's name, or "user"

	weights wildcard.NameTable[int64]
}

// GetMember returns the member that a call belongs to, in the form of [FoldLabelValue].
func (s *Share) GetMember(user string, labels map[string]string) string {
	member, _ := getCallValue(s.By, user, labels)
	return FoldLabelValue(s.By, member)
}

// GetGroup is [Share.GetMember] for GroupBy. It returns "" if `by` has one label.
func (s *Share) GetGroup(user string, labels map[string]string) string {
	if s.GroupBy == "" {
		return ""
	}
	group, _ := getCallValue(s.GroupBy, user, labels)
	return FoldLabelValue(s.GroupBy, group)
}

// GetWeight returns the weight of member, or else that of plan, or else 1.
func (s *Share) GetWeight(member, plan string) int64 { return s.findWeight(s.By, member, plan) }

// GetGroupWeight returns the weight of group, or else that of plan, or else 1.
func (s *Share) GetGroupWeight(group, plan string) int64 { return s.findWeight(s.GroupBy, group, plan) }

func (s *Share) findWeight(label, value, plan string) int64 {
	weight, listed := s.weights.Exact[value]
	if !listed && isCaseInsensitive(label) {
		weight, listed = s.weights.GetValue(value)
	}
	if !listed {
		weight, _ = s.weights.GetValue(plan)
	}
	return max(weight, 1)
}

// listLabels returns the value of `by`.
func (s *Share) listLabels() []string {
	if s.GroupBy == "" {
		return []string{s.By}
	}
	return []string{s.GroupBy, s.By}
}

// Shape is the part of a limit that defines what its stored counters mean. It cannot
// change while the limit keeps its name.
type Shape struct {
	Name   string
	Per    []string // "user" or label names; empty if all calls share one counter
	Unit   Unit
	Window Window
	// TokenWeights is nil unless Unit is Tokens and some part has a weight other than 1.
	TokenWeights *TokenWeights
}

// IsPerUser reports whether each user has separate counters.
func (s *Shape) IsPerUser() bool { return slices.Contains(s.Per, userKey) }

// IsCaseInsensitive reports whether Per has a label whose values GetSubject folds to lower case.
func (s *Shape) IsCaseInsensitive() bool { return slices.ContainsFunc(s.Per, isCaseInsensitive) }

// GetSubject returns the key of the counter that a call uses: "" if Per is empty, the call's
// value if Per has one name, or else a JSON array of the values. A plan, model or feature
// is folded to lower case, so that its spellings share one counter. An array longer than
// maxSubjectBytes is replaced by an array that holds only its SHA-256.
func (s *Shape) GetSubject(user string, labels map[string]string) string {
	switch len(s.Per) {
	case 0:
		return ""
	case 1:
		value, _ := getCallValue(s.Per[0], user, labels)
		return FoldLabelValue(s.Per[0], value)
	}
	values := make([]string, 0, maxLabels)
	for _, name := range s.Per {
		value, _ := getCallValue(name, user, labels)
		values = append(values, value)
	}
	return s.encodeSubject(values)
}

// FoldSubject converts a subject that was stored with its letter case preserved to the one
// that GetSubject returns for the same call. It is idempotent.
func (s *Shape) FoldSubject(subject string) string {
	if !s.IsCaseInsensitive() {
		return subject
	}
	if folded := wildcard.FoldCase(subject); len(s.Per) == 1 || folded == subject {
		return folded
	}
	values, isValid := s.SplitSubject(subject)
	if !isValid {
		return subject // It has no other form.
	}
	return s.encodeSubject(values)
}

// SplitSubject returns the value of each name in Per. isValid is false for a subject that was
// replaced by its hash, or that GetSubject cannot have returned.
func (s *Shape) SplitSubject(subject string) (values []string, isValid bool) {
	if len(s.Per) < 2 {
		return []string{subject}[:len(s.Per)], true
	}
	err := json.Unmarshal([]byte(subject), &values)
	return values, err == nil && len(values) == len(s.Per)
}

// encodeSubject returns the subject for the values of several names in Per. It
// overwrites values with their folded forms.
func (s *Shape) encodeSubject(values []string) string {
	array := appendJSONArray(make([]byte, 0, 128), values)
	// An oversized array is hashed with its letter case preserved, because a stored
	// digest cannot be converted and its counter would otherwise restart at zero.
	if len(array) <= maxSubjectBytes && s.IsCaseInsensitive() {
		for i, name := range s.Per {
			values[i] = FoldLabelValue(name, values[i])
		}
		array = appendJSONArray(array[:0], values)
	}
	if len(array) > maxSubjectBytes {
		return fmt.Sprintf(`["sha256:%x"]`, sha256.Sum256(array))
	}
	return string(array)
}

func appendJSONArray(dst []byte, values []string) []byte {
	separator := byte('[')
	for _, value := range values {
		dst = jsonstring.AppendQuoted(append(dst, separator), value)
		separator = ','
	}
	return append(dst, ']')
}

// Unit is what a limit counts. Amounts of USD are in nano-dollars.
type Unit uint8

// The units.
const (
	Requests Unit = iota
	Tokens
	USD
)

var unitNames = []string{Requests: "requests", Tokens: "tokens", USD: "usd"}

// String returns the unit's name in a policy file.
func (u Unit) String() string { return unitNames[u] }

// FormatAmount returns amount as a plain number: "1200", or for USD in dollars, "0.004".
func (u Unit) FormatAmount(amount int64) string {
	if u == USD {
		return usd.FormatDecimal(amount)
	}
	return strconv.FormatInt(amount, 10)
}

// FormatMaximum is the inverse of [Unit.ParseMaximum].
func (u Unit) FormatMaximum(maximum int64) string {
	if maximum == Unlimited {
		return unlimitedKeyword
	}
	return u.FormatAmount(maximum)
}
