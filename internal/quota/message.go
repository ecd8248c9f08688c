package quota

import (
	"strconv"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/usd"
)

// formatMessage returns the text for the end user. It has the figures of visible limits only.
func (r *Refusal) formatMessage(now dbtime.Time) string {
	if r.Limit == nil || r.Limit.DisplayName == "" {
		return r.formatCause(now)
	}
	name := r.Limit.DisplayName
	switch {
	case r.Reason != Exhausted:
		return name + ": " + r.formatCause(now)
	case !r.Limit.Visible:
		return name + " is used up." + r.formatRetryAdvice(now)
	case r.GetRemaining() > 0:
		return name + " has too little left for this request" + r.formatShortfall() + "." + r.formatRetryAdvice(now)
	}
	return name + " is used up" + r.formatFigures() + "." + r.formatRetryAdvice(now)
}

// formatCause is formatMessage for a limit that has no display name.
func (r *Refusal) formatCause(now dbtime.Time) string {
	switch r.Reason {
	case Paused:
		return "This service is paused. Please try again later."
	case Held:
		return "Other requests in progress are using the remaining allowance. Try again in a moment."
	case Busy:
		if r.Limit.Visible && r.GetRemaining() == 0 {
			return "Too much is in progress at once" + r.formatFigures() + ". Try again in a moment."
		}
		return "The service is busy. Try again in a moment."
	case RateLimited:
		return "Too many requests too quickly." + r.formatRetryAdvice(now)
	case NeverFits:
		return r.formatNeverFits()
	case Exhausted:
	}
	switch {
	case !r.Limit.Visible:
		return "This service has reached its usage limit." + r.formatRetryAdvice(now)
	case r.GetRemaining() > 0:
		return r.formatLimitName() + " is too close for this request" + r.formatShortfall() + "." + r.formatRetryAdvice(now)
	}
	return r.formatLimitName() + " reached" + r.formatFigures() + "." + r.formatRetryAdvice(now)
}

func (r *Refusal) formatShortfall() string {
	return " (it needs " + r.formatAmount(r.Cost) + ", with " + r.formatAmount(r.GetRemaining()) + " left)"
}

func (r *Refusal) formatNeverFits() string {
	lifetime := r.Limit.Window.Kind == policy.Lifetime
	switch {
	case r.Max == 0 && lifetime && r.Limit.Visible:
		return "You have no credit."
	case r.Max == 0:
		return "This is not available on your plan."
	case !r.Limit.Visible:
		return "This request is too large. Try a smaller one."
	}
	return "This request is too large (it needs " + r.formatAmount(r.Cost) + ", and the limit is " + r.formatAmount(r.Max) + "). Try a smaller one."
}

// formatLimitName returns a name such as "Daily limit".
func (r *Refusal) formatLimitName() string {
	switch w := r.Limit.Window; w.Kind {
	case policy.Calendar:
		return [...]string{
			policy.Minute: "Per-minute", policy.Hour: "Hourly", policy.Day: "Daily", policy.Week: "Weekly", policy.Month: "Monthly",
			policy.Year: "Yearly",
		}[w.Period] + " limit"
	case policy.Lifetime:
		return "Credit limit"
	default:
		return "Usage limit"
	}
}

// formatFigures returns text such as " (50/50)", with the unit unless that is requests.
func (r *Refusal) formatFigures() string {
	return " (" + r.formatNumber(r.Used+r.Reserved) + "/" + r.formatNumber(r.Max) + r.formatUnit(r.Max) + ")"
}

func (r *Refusal) formatAmount(n int64) string { return r.formatNumber(n) + r.formatUnit(n) }

func (r *Refusal) formatUnit(n int64) string {
	switch {
	case r.Limit.Unit != policy.Tokens:
		return ""
	case n == 1:
		return " token"
	}
	return " tokens"
}

// formatNumber returns text such as "12,000" or "$12.50".
func (r *Refusal) formatNumber(n int64) string {
	if r.Limit.Unit == policy.USD {
		return usd.FormatCurrency(n)
	}
	return usd.GroupThousands(strconv.FormatInt(n, 10))
}

// formatRetryAdvice returns the sentence that says when to retry, or "" if waiting cannot help.
func (r *Refusal) formatRetryAdvice(now dbtime.Time) string {
	if r.RetryAt == 0 {
		return ""
	}
	w := r.Limit.Window
	if r.Limit.Visible && w.Kind == policy.Calendar && !w.IsBilling && r.RetryAt == r.ResetsAt {
		// The date is read at noon, because the reset may follow other time zone data than w.Zone.
		switch reset := r.ResetsAt.ToStd().Add(12 * time.Hour).In(w.Zone); w.Period {
		case policy.Day:
			return " Resets at midnight " + w.Zone.String() + "."
		case policy.Week:
			return " Resets on Monday at midnight " + w.Zone.String() + "."
		case policy.Month, policy.Year:
			return " Resets on " + reset.Format("2 January") + " at midnight " + w.Zone.String() + "."
		case policy.Minute, policy.Hour:
		}
	}
	return " Try again in " + formatDelay(r.RetryAt.Sub(now)) + "."
}

// formatDelay returns text such as "3 minutes". It rounds up, so that nobody retries too early.
func formatDelay(wait time.Duration) string {
	unit, word := time.Second, " second"
	switch {
	case wait > 48*time.Hour:
		unit, word = 24*time.Hour, " day"
	case wait > 2*time.Hour || wait > 59*time.Minute && wait <= time.Hour:
		unit, word = time.Hour, " hour"
	case wait > 59*time.Second:
		unit, word = time.Minute, " minute"
	}
	n := int64((wait + unit - 1) / unit)
	if n != 1 {
		word += "s"
	}
	return strconv.FormatInt(n, 10) + word
}
