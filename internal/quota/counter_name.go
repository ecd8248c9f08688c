package quota

import (
	"github.com/ration/ration/internal/policy"
)

// CounterName names one counter as an operator does; see [Rules.FindCounter].
type CounterName struct {
	Limit  string
	User   string
	Labels map[string]string
}

// NewCounterName returns the name of the counter that a call uses, on a limit that counts by per.
func NewCounterName(limit string, per []string, user string, labels map[string]string) *CounterName {
	name := &CounterName{Limit: limit, Labels: map[string]string{}}
	for _, label := range per {
		if label == "user" {
			name.User = user
		} else {
			name.Labels[label] = policy.FoldLabelValue(label, labels[label])
		}
	}
	return name
}

// ParseCounterName reverses [policy.Shape.GetSubject]. It returns nil for a subject that is a digest.
func ParseCounterName(limit string, per []string, subject string) *CounterName {
	values, isValid := (&policy.Shape{Per: per}).SplitSubject(subject)
	if !isValid {
		return nil
	}
	valuesByLabel := make(map[string]string, len(per))
	for i, label := range per {
		valuesByLabel[label] = values[i]
	}
	return NewCounterName(limit, per, valuesByLabel["user"], valuesByLabel)
}

// ParseSubject is [ParseCounterName] for any limit that was ever stored, and returns its unit too.
func (r *Rules) ParseSubject(limit, subject string) (name *CounterName, unit string) {
	for _, spec := range r.specsByID {
		if spec.Name == limit {
			return ParseCounterName(limit, spec.Per, subject), spec.Unit.String()
		}
	}
	return nil, ""
}

// GetAccountLabel returns the label, or "user", that names an account. It is "" if there is none.
func (r *Rules) GetAccountLabel() string {
	if r.Policy == nil {
		return ""
	}
	return r.Policy.Account
}
