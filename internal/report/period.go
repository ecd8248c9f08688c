package report

import (
	"strings"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// Period names a UTC day or month.
type Period struct {
	Window string      // "day" or "month"; empty means "month"
	At     dbtime.Time // any time in it; zero for now
}

var (
	utcDay   = policy.Window{Kind: policy.Calendar, Period: policy.Day, Zone: time.UTC}
	utcMonth = policy.Window{Kind: policy.Calendar, Period: policy.Month, Zone: time.UTC, ResetDay: 1}
)

func (p Period) parseWindow() (policy.Window, error) {
	if err := checkAt(p.At); err != nil {
		return policy.Window{}, err
	}
	switch strings.ToLower(p.Window) {
	case "day":
		return utcDay, nil
	case "month", "":
		return utcMonth, nil
	}
	return policy.Window{}, quota.NewInvalidFieldError("window", `must be "day" or "month"`)
}

// checkAt rejects a time whose period could end beyond the range of a timestamp.
func checkAt(at dbtime.Time) error {
	if at.ToStd().Year() >= 9999 {
		return quota.NewInvalidFieldError("at", "must be before the year 9999: leave it out to mean now")
	}
	return nil
}

func getWindowSpan(w policy.Window, t time.Time) (span store.Span) {
	span.Start, span.End = w.GetBounds(t)
	return span
}
