package main

import (
	"strings"
	"testing"
	"time"
)

func TestRetentionFlag(t *testing.T) {
	parseRetention := func(args ...string) (time.Duration, error) {
		var cli commands
		_, err := newParser(&cli).Parse(append([]string{"serve", "--database-url=x", "--caller-keys=x", "--admin-keys=x"}, args...))
		return cli.Serve.Retention.duration, err
	}
	const day = 24 * time.Hour
	for text, expected := range map[string]time.Duration{"400d": 400 * day, "1_000 Days\r\n": 1000 * day, "24h": day, "": 0} {
		t.Setenv("RATION_RETENTION", text)
		if actual, err := parseRetention(); actual != expected || err != nil {
			t.Errorf("%q gave %v and %v, expected %v", text, actual, err, expected)
		}
	}
	for text, expected := range map[string]string{
		"400": "write it like 400d", "13m": "days or hours", "1y": "days or hours", "-5d": "days or hours", "1.5d": "whole number",
		"0d": "shorter than 1d", "23h": "shorter than 1d", "200000d": "longer than 36500d", "99999999999999999999h": "longer than",
	} {
		if _, err := parseRetention("--retention=" + text); err == nil || !strings.Contains(err.Error(), expected) || !strings.Contains(err.Error(), "--retention") {
			t.Errorf("%q gave %v, expected %q", text, err, expected)
		}
	}
}
