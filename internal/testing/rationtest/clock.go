package rationtest

import "time"

// StartTime is the initial time of every service: a Tuesday in the middle of a month.
var StartTime = time.Date(2026, time.March, 10, 12, 0, 0, 0, time.UTC)

// Now returns the service's time.
func (s *Service) Now() time.Time {
	s.t.Helper()
	now, err := s.Store.ReadClock(s.t.Context())
	s.requireNoError(err)
	return now.ToStd()
}

// SetTime stops the clock at t. Reservations that are then due expire in the
// background; [Service.WaitForExpiry] waits for that.
func (s *Service) SetTime(t time.Time) {
	s.t.Helper()
	s.Exec("UPDATE ration.settings SET clock_stopped_at = $1", t)
}

// AdvanceClock adds d to the stopped clock.
func (s *Service) AdvanceClock(d time.Duration) {
	s.t.Helper()
	s.SetTime(s.Now().Add(d))
}

// UseRealClock switches the service to the database's real time.
func (s *Service) UseRealClock() {
	s.t.Helper()
	s.Exec("UPDATE ration.settings SET clock_stopped_at = NULL")
}

// WaitForExpiry runs the first replica's expiry until no open reservation is past its expires_at.
func (s *Service) WaitForExpiry() {
	s.t.Helper()
	s.WaitUntil("the reservations have expired", func() bool {
		s.requireNoError(s.Replicas[0].GetEngine().ExpireReservations(s.t.Context()))
		return s.Query("SELECT count(*) FROM ration.ledger WHERE expires_at <= (SELECT now FROM ration.clock)") == "0"
	})
}
