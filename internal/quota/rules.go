package quota

import (
	"cmp"
	"maps"
	"slices"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/policy"
)

// Rules is the policy and the pauses as of one revision. It is immutable, so goroutines may share it.
type Rules struct {
	Revision int64
	Policy   *policy.Policy // nil until one is applied
	Pauses   []Pause
	// PolicyVersions lists every stored policy by number. The last one is Policy.
	PolicyVersions []PolicyVersion
	// ZoneVersion is the release of the time zone data in force, such as "2026c".
	ZoneVersion string

	pausesByUser    map[string][]*Pause
	specsByID       map[int32]*counter.Spec
	specsByIndex    []*counter.Spec // parallel to Policy.Limits
	hasSharedLimit  bool
	hasMarkup       bool
	hasFoldedLimit  bool // the subjects of some stored limit are case-insensitive
	usesCallerLabel bool
}

// NewRules combines a policy with the shapes of every limit that was ever stored, by id.
func NewRules(revision int64, p *policy.Policy, shapes map[int32]policy.Shape, pauses []Pause) *Rules {
	r := &Rules{Revision: revision, Policy: p, Pauses: pauses}
	r.pausesByUser, r.specsByID = make(map[string][]*Pause, len(pauses)), make(map[int32]*counter.Spec, len(shapes))
	for i := range pauses {
		r.pausesByUser[pauses[i].User] = append(r.pausesByUser[pauses[i].User], &pauses[i])
		_, isOnCaller := pauses[i].Labels[LabelCaller]
		r.usesCallerLabel = r.usesCallerLabel || isOnCaller
	}
	if p == nil {
		return r
	}
	r.usesCallerLabel = r.usesCallerLabel || slices.Contains(p.ListLabelNames(), LabelCaller)
	r.specsByIndex = make([]*counter.Spec, len(p.Limits))
	for id, shape := range shapes {
		spec := counter.NewSpec(id, shape, p.GetLimit(shape.Name))
		spec.IsPerAccount = slices.Contains(shape.Per, p.Account)
		r.specsByID[id], r.hasFoldedLimit = spec, r.hasFoldedLimit || spec.IsCaseInsensitive()
		if spec.Members != nil {
			r.specsByID[spec.Members.ID] = spec.Members
		}
		if spec.Limit != nil {
			r.specsByIndex[spec.Limit.Index], r.hasSharedLimit = spec, r.hasSharedLimit || isShared(spec.Limit)
			r.hasMarkup = r.hasMarkup || spec.Limit.HasMarkup()
		}
	}
	return r
}

// FindSpec returns the spec with that id, or nil.
func (r *Rules) FindSpec(id int32) *counter.Spec { return r.specsByID[id] }

// GetSpec returns the spec of a limit of the policy.
func (r *Rules) GetSpec(limit *policy.Limit) *counter.Spec { return r.specsByIndex[limit.Index] }

// ListSpecs returns every spec, by id. Those that count members come first.
func (r *Rules) ListSpecs() []*counter.Spec {
	return slices.SortedFunc(maps.Values(r.specsByID), func(a, b *counter.Spec) int { return cmp.Compare(a.ID, b.ID) })
}

// FoldHolds rewrites the subjects of stored holds in place, so that they name today's
// counters. Stored format 1 kept the letter case of a plan, model or feature in a subject.
// A migration has merged those counters, but the history is append-only. FoldHolds is
// idempotent, and writes nothing to a hold whose subject is already folded.
func (r *Rules) FoldHolds(holds []Hold) {
	if !r.hasFoldedLimit {
		return
	}
	for i, h := range holds {
		if spec := r.FindSpec(h.Limit); spec != nil {
			if folded := spec.FoldSubject(h.Subject); folded != h.Subject {
				holds[i].Subject = folded
			}
		}
	}
}

// ResolveLabels returns the labels that the rules are matched against, for a call made
// with the key named actor. It copies labels only if the rules use [LabelCaller].
func (r *Rules) ResolveLabels(labels map[string]string, actor string) map[string]string {
	if !r.usesCallerLabel {
		return labels
	}
	return AddDefaultCaller(labels, actor)
}

// AddDefaultCaller returns a copy of labels with [LabelCaller] set to actor, or labels
// itself if it has that label.
func AddDefaultCaller(labels map[string]string, actor string) map[string]string {
	if _, ok := labels[LabelCaller]; ok || actor == "" {
		return labels
	}
	resolved := make(map[string]string, len(labels)+1)
	maps.Copy(resolved, labels)
	resolved[LabelCaller] = actor
	return resolved
}
