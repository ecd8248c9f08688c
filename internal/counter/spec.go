package counter

import (
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// Spec describes the counters of one limit. It outlives the limit's entry in the policy,
// so that reservations made under the limit can still be closed. Goroutines may share it.
type Spec struct {
	policy.Shape
	ID    int32         // of the row in ration.limits; negated if CountsMembers
	Limit *policy.Limit // nil if the policy no longer has it, or if CountsMembers

	WindowText string // Window.String()
	IsPerUser  bool   // the cached result of Shape.IsPerUser
	// IsPerAccount means that Per has the account's label of the policy in force.
	IsPerAccount  bool
	AcceptsCredit bool // the cached result of Window.AcceptsCredit
	// CanSkipRead means that decisions usually depend only on whether the total is below
	// the maximum; see [Counter.SkipRead].
	CanSkipRead bool
	// CanCacheRow is CanSkipRead for a window with a timeline; see [Counter.LoadCached].
	CanCacheRow bool

	// Members describes the counters that hold each member's load, if the window can be
	// shared. They are ordinary counters with no maximum. Their ID is this one negated,
	// which keeps them out of ration.usage and out of the reach of overrides.
	Members       *Spec
	CountsMembers bool // this is the Members of another Spec

	cachedPeriod atomic.Pointer[Period]
}

// NewSpec returns the Spec of the stored limit id. limit is nil if the policy does not have it.
func NewSpec(id int32, shape policy.Shape, limit *policy.Limit) *Spec {
	s := &Spec{Shape: shape, ID: id, Limit: limit, WindowText: shape.Window.String(), IsPerUser: shape.IsPerUser()}
	s.AcceptsCredit = s.Window.AcceptsCredit()
	isPlain := limit != nil && s.Window.Kind != policy.Request && limit.Share == nil && limit.Adaptive == nil
	s.CanSkipRead, s.CanCacheRow = isPlain && !s.HasTimeline(), isPlain && s.HasTimeline()
	// A limit that is not shared now may have been when a reservation was made.
	if kind := s.Window.Kind; kind == policy.InFlight || kind == policy.Rolling {
		s.Members = &Spec{Shape: shape, ID: -id, WindowText: s.WindowText, IsPerUser: s.IsPerUser, CountsMembers: true}
	}
	return s
}

// NewCounter returns the subject's counter in the window that contains at, for storage to load.
func (s *Spec) NewCounter(subject string, at dbtime.Time) *Counter {
	return s.NewAccountCounter(subject, at, "", nil)
}

// NewAccountCounter is [Spec.NewCounter] for a caller of that account, whose settings may be nil.
func (s *Spec) NewAccountCounter(subject string, at dbtime.Time, accountID string, settings *account.Account) *Counter {
	period := s.GetAccountPeriod(settings, at)
	c := &Counter{Limit: s.ID, Period: period.Start, Subject: subject, Spec: s, PeriodEnd: period.End}
	if s.IsPerAccount {
		c.AccountID, c.Account = accountID, settings
	}
	return c
}

func (s *Spec) isShadow() bool { return s.Limit != nil && s.Limit.Shadow }

// BuildMemberKey returns the key of a member's load on the shared counter. Its subject is
// the member's length, a colon, the member and the shared subject.
func BuildMemberKey(shared Key, member string) Key {
	return Key{Limit: -shared.Limit, Subject: strconv.Itoa(len(member)) + ":" + member + shared.Subject}
}

// BuildGroupMemberKey is [BuildMemberKey] for a member of a group. Its subject starts with both
// lengths and a comma between them, so it never equals the subject of the group's own load.
func BuildGroupMemberKey(shared Key, group, member string) Key {
	return Key{Limit: -shared.Limit, Subject: strconv.Itoa(len(group)) + "," + strconv.Itoa(len(member)) + ":" + group + member + shared.Subject}
}

// FoldSubject returns the current form of a subject that stored format 1 wrote, which kept
// the letter case of a plan, model or feature.
//
// In a member's load it folds the shared subject and keeps the member. The key does not
// record which label the member came from, and `share.by` can change, so folding the
// member would make a hold's counter depend on the policy in force.
func (s *Spec) FoldSubject(subject string) string {
	if !s.CountsMembers || !s.IsCaseInsensitive() {
		return s.Shape.FoldSubject(subject)
	}
	digits, rest, _ := strings.Cut(subject, ":")
	memberLength, err := strconv.Atoi(digits)
	if err != nil || memberLength < 0 || memberLength > len(rest) {
		return subject // Stored format 1 cannot have written it.
	}
	member, shared := rest[:memberLength], rest[memberLength:]
	if folded := s.Shape.FoldSubject(shared); folded != shared {
		return BuildMemberKey(Key{Subject: folded}, member).Subject
	}
	return subject
}
