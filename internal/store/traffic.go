package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// SampledCall is a granted call, or the sum of several with one user and the same labels.
type SampledCall struct {
	Hour      time.Time
	User      string
	Labels    map[string]string // never nil
	Actor     string            // the key's name; empty for a sum, whose Labels have it as the default caller
	HasTokens bool
	CostGiven bool // the call sent cost_nanousd; false for a sum, which does not record it
}

// SampleCalls returns calls made in span, the latest first: one for each set of
// labels, and those of user unless it is empty. sample_calls.sql bounds the rows read.
func (s *Store) SampleCalls(ctx context.Context, span Span, user string) (calls []SampledCall, err error) {
	if err := s.sampling.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.sampling.Release(1)
	err = s.ReadReport(ctx, func(r *Report) error {
		calls, err = queryReport[SampledCall](ctx, r, "sample_calls", span.Start.Truncate(time.Hour), user, listDays(span))
		return err
	})
	return calls, err
}

// ListChargedValues returns up to 1,000 values of label for each UTC day that overlaps span.
func (s *Store) ListChargedValues(ctx context.Context, span Span, label string) ([]string, error) {
	rows, _ := s.pool.Query(ctx, s.loadSQL("charged_values"), listDays(span), label)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// FilterUnchargedLabels returns those of labels that have no charge on any UTC day that overlaps span.
func (s *Store) FilterUnchargedLabels(ctx context.Context, span Span, labels []string) ([]string, error) {
	rows, _ := s.pool.Query(ctx, s.loadSQL("uncharged_labels"), listDays(span), labels)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// HasChargedValue reports whether that value of label has a charge on a UTC day that overlaps span.
func (s *Store) HasChargedValue(ctx context.Context, span Span, label, value string) (found bool, err error) {
	err = s.pool.QueryRow(ctx, s.loadSQL("has_charged_value"), listDays(span), label, value).Scan(&found)
	return found, err
}

// listDays returns the start of each UTC day that overlaps span.
func listDays(span Span) (days []time.Time) {
	const day = 24 * time.Hour
	for start := span.Start.Truncate(day); !start.After(span.End); start = start.Add(day) {
		days = append(days, start)
	}
	return days
}
