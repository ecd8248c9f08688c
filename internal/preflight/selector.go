package preflight

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// selectorCheckTimeout is short because the operator waits for the response to a pause.
const selectorCheckTimeout = 5 * time.Second

// RejectWildcards returns an error if the user or a label value looks like one of a
// policy's patterns. Overrides, grants, adjustments and pauses compare values
// literally, so such a change would affect nobody. A value that a recent call has
// is accepted, unless it is only asterisks: an end user could choose that name.
func RejectWildcards(ctx context.Context, db *store.Store, user string, labels map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, selectorCheckTimeout)
	defer cancel()
	valuesByName := listSelectorValues(user, labels)
	for _, name := range slices.Sorted(maps.Keys(valuesByName)) {
		value := valuesByName[name]
		if !strings.Contains(value, "*") || strings.Trim(value, "*") != "" && isKnownValue(ctx, db, name, value) {
			continue
		}
		field := name
		if name != userName {
			field = fmt.Sprintf("labels[%q]", name)
		}
		return quota.NewInvalidFieldError(field, fmt.Sprintf(`is %q, but "*" is not a wildcard here: name one value, `+
			"change `max` or `when` in the policy to limit many, or leave the field out of a pause to match every value. "+
			"If that is the exact value, set literal (--literal)", value))
	}
	return nil
}

// isKnownValue reports whether a recent call has the value. It returns false if the
// traffic cannot be read, since the caller's error names a fix that needs no read.
func isKnownValue(ctx context.Context, db *store.Store, name, value string) bool {
	now, err := db.ReadClock(ctx)
	if err != nil {
		return false
	}
	t, err := readTraffic(ctx, db, now, "")
	if err != nil {
		return false
	}
	found, err := t.hasValue(ctx, name, value)
	return found && err == nil
}

// CheckPause returns warnings if the normalized pause matches no recent call. It never fails,
// because the pause is in force by then.
func CheckPause(ctx context.Context, db *store.Store, pause quota.Pause) []string {
	ctx, cancel := context.WithTimeout(ctx, selectorCheckTimeout)
	defer cancel()
	warnings, err := describeUnmatchedPause(ctx, db, pause)
	if err != nil {
		return []string{"the pause was not checked against recent calls: " + err.Error()}
	}
	for i, warning := range warnings {
		warnings[i] = "the pause matches nothing seen: " + warning
	}
	return warnings
}

func describeUnmatchedPause(ctx context.Context, db *store.Store, pause quota.Pause) (warnings []string, err error) {
	valuesByName := listSelectorValues(pause.User, pause.Labels)
	if len(valuesByName) == 0 {
		return nil, nil
	}
	now, err := db.ReadClock(ctx)
	if err != nil {
		return nil, err
	}
	names := slices.Sorted(maps.Keys(valuesByName))
	if len(names) == 1 {
		// The usual pause is answered by one index lookup, with no sample.
		if found, err := db.HasChargedValue(ctx, getRecentSpan(now), names[0], valuesByName[names[0]]); found || err != nil {
			return nil, err
		}
	}
	t, err := readTraffic(ctx, db, now, pause.User)
	if err != nil || slices.ContainsFunc(t.sample, func(call store.SampledCall) bool { return pause.Matches(call.User, call.Labels) }) {
		return nil, err
	}
	if warnings, err = t.describeUnseenLabels(ctx, names); err != nil || len(warnings) > 0 {
		return warnings, err
	}
	for _, name := range names {
		found, err := t.hasValue(ctx, name, valuesByName[name])
		if err != nil {
			return nil, err
		}
		if !found {
			warnings = append(warnings, fmt.Sprintf("no granted call of the last %d days has %s %q%s",
				trafficDays, name, valuesByName[name], formatSuggestion(valuesByName[name], t.listValues(name))))
		}
	}
	if len(warnings) == 0 && len(valuesByName) > 1 {
		warnings = append(warnings, "each of its values occurs, but no call in a sample of recent calls has them together")
	}
	return warnings, nil
}

// listSelectorValues returns the labels, and the user under userName.
func listSelectorValues(user string, labels map[string]string) map[string]string {
	valuesByName := make(map[string]string, len(labels)+1)
	maps.Copy(valuesByName, labels)
	if user != "" {
		valuesByName[userName] = user
	}
	return valuesByName
}
