package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/ration/ration/internal/retention"
)

// maxRetentionDays is a century, well within the range of a [time.Duration].
const maxRetentionDays = 36_500

// retentionPattern has no unit for months or years, whose lengths vary, nor "m", which could be either minutes or months.
var retentionPattern = regexp.MustCompile(`^(\d+(?:_\d+)*) ?(d|days?|h|hours?)$`)

// retentionPeriod is the value of --retention. An empty value keeps everything.
type retentionPeriod struct{ duration time.Duration }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (p *retentionPeriod) UnmarshalText(value []byte) error {
	text := strings.TrimSpace(string(value))
	if text == "" {
		return nil
	}
	match := retentionPattern.FindStringSubmatch(strings.ToLower(text))
	if match == nil {
		return fmt.Errorf("%q is not a whole number of days or hours: write it like 400d, or omit the flag to keep everything", text)
	}
	unit := time.Hour
	if match[2][0] == 'd' {
		unit *= 24
	}
	count, err := strconv.ParseInt(strings.ReplaceAll(match[1], "_", ""), 10, 64)
	if err != nil || count > int64(maxRetentionDays*24*time.Hour/unit) {
		return fmt.Errorf("%q is longer than %dd: omit the flag to keep everything", text, maxRetentionDays)
	}
	p.duration = time.Duration(count) * unit
	return retention.CheckPeriod(p.duration)
}
