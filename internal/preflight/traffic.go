package preflight

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const (
	// trafficDays is how far back a call counts as recent. A week includes weekly jobs.
	trafficDays = 7

	// userName is the name of the call's user in a list of label names.
	userName = store.ByUser
)

// traffic is the recent calls. The sample has a bounded size, so on a busy database
// it can lack a rare label or value; the daily sums are then searched by key.
type traffic struct {
	db     *store.Store
	span   store.Span
	sample []store.SampledCall
}

func getRecentSpan(now dbtime.Time) store.Span {
	return store.Span{Start: now.ToStd().Add(-trafficDays * 24 * time.Hour), End: now.ToStd()}
}

// readTraffic samples the calls before now. If user is not empty, the sample includes that user's.
func readTraffic(ctx context.Context, db *store.Store, now dbtime.Time, user string) (*traffic, error) {
	t := &traffic{db: db, span: getRecentSpan(now)}
	var err error
	if t.sample, err = db.SampleCalls(ctx, t.span, user); err != nil {
		return nil, err
	}
	for i := range t.sample {
		if call := &t.sample[i]; call.Labels[quota.LabelCaller] == "" && call.Actor != "" {
			call.Labels[quota.LabelCaller] = call.Actor
		}
	}
	return t, nil
}

// listLabelNames returns the sorted names of the labels in the sample.
func (t *traffic) listLabelNames() []string {
	names := map[string]bool{quota.LabelCaller: true}
	for _, call := range t.sample {
		for name := range call.Labels {
			names[name] = true
		}
	}
	return slices.Sorted(maps.Keys(names))
}

// listValues returns the sorted users, or values of a label, in the sample.
func (t *traffic) listValues(name string) []string {
	values := map[string]bool{}
	for _, call := range t.sample {
		if name == userName {
			values[call.User] = true
		} else if value, ok := call.Labels[name]; ok {
			values[value] = true
		}
	}
	return slices.Sorted(maps.Keys(values))
}

// describeUnseenLabels returns a warning for each name that no recent call has as a label.
func (t *traffic) describeUnseenLabels(ctx context.Context, names []string) (warnings []string, err error) {
	sampled := t.listLabelNames()
	unsampled := slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		_, found := slices.BinarySearch(sampled, name)
		return found || name == userName
	})
	unseen, err := t.db.FilterUnchargedLabels(ctx, t.span, unsampled)
	for _, name := range unseen {
		warnings = append(warnings, fmt.Sprintf("no call of the last %d days has the label %q%s", trafficDays, name, formatSuggestion(name, sampled)))
	}
	return warnings, err
}

// hasValue reports whether a recent call has that user, or that value of a label.
func (t *traffic) hasValue(ctx context.Context, name, value string) (bool, error) {
	if slices.ContainsFunc(t.listValues(name), func(seen string) bool { return policy.EqualLabelValues(name, seen, value) }) {
		return true, nil
	}
	return t.db.HasChargedValue(ctx, t.span, name, value)
}

// checkLabelNames returns a warning for each label of next that no recent call has.
func checkLabelNames(ctx context.Context, t *traffic, next *policy.Policy) ([]string, error) {
	names := slices.DeleteFunc(next.ListLabelNames(), func(name string) bool { return name == quota.LabelCaller })
	if len(t.sample) > 0 || len(names) == 0 {
		return t.describeUnseenLabels(ctx, names)
	}
	for i, name := range names {
		names[i] = strconv.Quote(name)
	}
	return []string{fmt.Sprintf("there are no calls of the last %d days, so these labels were not checked: %s",
		trafficDays, strings.Join(truncateFindings(names), ", "))}, nil
}
