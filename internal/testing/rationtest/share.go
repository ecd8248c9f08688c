package rationtest

import "testing"

// ShareWith returns the same service for a subtest, whose failures it then reports.
func (s *Service) ShareWith(t testing.TB) *Service {
	shared := *s
	shared.t = t
	return &shared
}
