package rationtest

import (
	"bytes"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Exec runs a statement.
func (s *Service) Exec(sql string, args ...any) {
	s.t.Helper()
	_, err := s.DB.Exec(s.t.Context(), sql, args...)
	s.requireNoError(err)
}

// Query returns rows as `psql -At` prints them: a line each, with | between columns
// and nothing for a null.
func (s *Service) Query(sql string, args ...any) string {
	s.t.Helper()
	rows, _ := s.DB.Query(s.t.Context(), sql, append([]any{pgx.QueryResultFormats{pgx.TextFormatCode}}, args...)...)
	lines, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (string, error) {
		return string(bytes.Join(row.RawValues(), []byte("|"))), nil
	})
	s.requireNoError(err)
	return strings.Join(lines, "\n")
}

// AssertRows fails the test unless sql returns expectedRows, in the format of [Service.Query].
func (s *Service) AssertRows(sql string, expectedRows ...string) {
	s.t.Helper()
	if got, expected := s.Query(sql), strings.Join(expectedRows, "\n"); got != expected {
		s.t.Errorf("%s\ngot:\n%s\nexpected:\n%s", sql, got, expected)
	}
}
