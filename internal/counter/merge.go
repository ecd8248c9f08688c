package counter

import (
	"cmp"
	"slices"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
)

// KeyedRow is a row with its key.
type KeyedRow struct {
	Key
	Row
}

// MergeRows returns the row that replaces sources, which are format 1 rows of one period
// whose subjects differ only in letter case. It modifies sources.
//
// Amounts are summed as of now. The key, maximum and refill rate are those of the source
// that was written last. Every slot is kept, because open holds name their slots. A merged
// first-use counter can therefore have several, and its window ends with the last of them.
func (s *Spec) MergeRows(sources []*KeyedRow, now dbtime.Time) *KeyedRow {
	slices.SortFunc(sources, func(a, b *KeyedRow) int { return cmp.Compare(b.Revision, a.Revision) })
	merged := *sources[0]
	isOpen := func(r *KeyedRow) bool { return s.ComputeEnd(r.Period, &r.Row) > now }
	if s.Window.Kind == policy.FirstUse && !slices.ContainsFunc(sources, isOpen) {
		return &merged // All the windows have ended, and a row shows only the latest.
	}
	merged.Row = Row{Revision: merged.Revision, Max: merged.Max, Timeline: Timeline{Rate: merged.Timeline.Rate}}
	for _, source := range sources {
		s.advanceFormat1(&source.Row, now)
		merged.Used += min(source.Used, MaxTotal-merged.Used-merged.Reserved)
		merged.Reserved += min(source.Reserved, MaxTotal-merged.Used-merged.Reserved)
		merged.Granted += min(source.Granted, MaxGranted-merged.Granted)
		merged.Timeline.merge(&source.Timeline)
		merged.State.merge(&source.State)
	}
	return &merged
}

// advanceFormat1 brings a row up to now by the rules of the release that wrote it, so that
// the result of the migration does not change with those of [Counter.Advance].
func (s *Spec) advanceFormat1(r *Row, now dbtime.Time) {
	t := &r.Timeline
	if !s.HasTimeline() || now <= t.At {
		return
	}
	if s.Window.Kind == policy.Refill {
		r.Used = Level{t.Rate, r.Used, t.Carry}.drain(now-t.At, s.Window.Length).Used
	}
	for ; len(t.Slots) > 0 && t.Slots[0].End <= now; t.Slots = t.Slots[1:] {
		r.Used, r.Reserved = max(0, r.Used-t.Slots[0].Used), max(0, r.Reserved-t.Slots[0].Reserved)
		r.Granted, r.State.Alerted = 0, nil // A rolling counter has neither.
	}
	t.At = now
}

func (t *Timeline) merge(source *Timeline) {
	t.At = max(t.At, source.At)
	for _, s := range source.Slots {
		merged := t.insertSlot(s.End)
		merged.Used += s.Used
		merged.Reserved += s.Reserved
	}
}

// merge keeps every threshold that has fired and the lowest adaptive maximum. It drops
// Demands, which are keyed by a hash of the old subject, and which each member's next call restores.
func (s *State) merge(source *State) {
	s.Alerted = slices.Compact(slices.Sorted(slices.Values(append(s.Alerted, source.Alerted...))))
	if source.Adaptive != nil && (s.Adaptive == nil || source.Adaptive.Max < s.Adaptive.Max) {
		s.Adaptive = source.Adaptive
	}
}
