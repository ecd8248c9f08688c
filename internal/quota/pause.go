package quota

import (
	"fmt"
	"maps"
	"slices"

	"github.com/ration/ration/internal/policy"
)

// Pause stops the calls of a user, or with some labels, or both, or all.
type Pause struct {
	User   string
	Labels map[string]string
}

// Normalize returns p with the label "user" moved to User, which is what that name
// means in a policy. If the label is empty or differs from User, it returns p and an error.
func (p Pause) Normalize() (Pause, error) {
	const field = `labels["user"]`
	user, ok := p.Labels["user"]
	switch {
	case !ok:
		return p, nil
	case user == "":
		return p, NewInvalidFieldError(field, "is empty: name a user, or leave it out to match every user")
	case p.User != "" && p.User != user:
		return p, NewInvalidFieldError(field, fmt.Sprintf("is %q, but user is %q: give only one of them", user, p.User))
	}
	labels := maps.Clone(p.Labels)
	delete(labels, "user")
	return Pause{User: user, Labels: labels}, nil
}

// Equal reports whether p and other, both normalized, match the same calls.
func (p Pause) Equal(other Pause) bool {
	return p.User == other.User && len(p.Labels) == len(other.Labels) && p.Matches(other.User, other.Labels)
}

// Matches reports whether the pause applies to a call. The call must carry every
// label of the pause, even one whose value is empty.
func (p Pause) Matches(user string, labels map[string]string) bool {
	for name := range p.Labels {
		if _, ok := labels[name]; !ok {
			return false
		}
	}
	return (p.User == "" || p.User == user) && p.HasLabels(labels)
}

// HasLabels reports whether labels has each value in p.Labels. A missing label has the empty value.
func (p Pause) HasLabels(labels map[string]string) bool {
	for name, expected := range p.Labels {
		if !policy.EqualLabelValues(name, labels[name], expected) {
			return false
		}
	}
	return true
}

func (r *Rules) isPaused(user string, labels map[string]string) bool {
	covers := func(p *Pause) bool { return p.Matches(user, labels) }
	return slices.ContainsFunc(r.pausesByUser[user], covers) || slices.ContainsFunc(r.pausesByUser[""], covers)
}
