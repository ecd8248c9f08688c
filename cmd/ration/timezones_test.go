package main

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/migrations"
)

func formatDailyPolicy(zone string) string {
	return "limits: {daily: {unit: requests, window: day, max: 2, timezone: " + zone + "}}"
}

// assertStatus checks the first limit on every replica.
func assertStatus(t *testing.T, s *rationtest.Service, expectedUsed int64, expectedReset string) {
	t.Helper()
	for replica := range s.Replicas {
		response, err := s.NewQuotaClient(replica).GetStatus(t.Context(), &rationv1.GetStatusRequest{User: "ann"})
		requireNoError(t, err)
		limit := response.GetLimits()[0]
		if reset := limit.GetResetsAt().AsTime().Format(time.RFC3339); limit.GetUsed() != expectedUsed || reset != expectedReset {
			t.Errorf("replica %d: %d used until %s, expected %d until %s", replica, limit.GetUsed(), reset, expectedUsed, expectedReset)
		}
	}
}

// writeZoneDirectory writes a release in which zone has the built-in rules of sourceZone.
func writeZoneDirectory(t *testing.T, version, zone, sourceZone string) string {
	t.Helper()
	files, err := policy.ReadBuiltInZoneFiles(policy.BuiltInZoneVersion, []string{sourceZone})
	requireNoError(t, err)
	directory := filepath.Dir(writeFile(t, "tzdata.zi", "# version "+version+"\n# redo posix_only\n"))
	requireNoError(t, os.MkdirAll(filepath.Join(directory, filepath.Dir(zone)), 0o700))
	requireNoError(t, os.WriteFile(filepath.Join(directory, zone), files[sourceZone], 0o600))
	return directory
}

func TestUpgradeFrom2025cKeepsTheWindowInProgress(t *testing.T) {
	for zone, resets := range map[string][2]string{
		"America/Vancouver": {"2027-01-16T08:00:00Z", "2027-01-17T07:00:00Z"},
		"Africa/Casablanca": {"2027-01-15T23:00:00Z", "2027-01-17T00:00:00Z"},
	} {
		t.Run(zone, func(t *testing.T) {
			t.Parallel()
			sh, s := startShell(t, formatDailyPolicy(zone))
			s.SetTime(time.Date(2027, time.January, 15, 12, 0, 0, 0, time.UTC))
			s.Exec("DELETE FROM ration.time_zone_updates WHERE version <> '2025c'")
			s.RestartReplica(0)
			sh.assertCommand(0, "Settled", "settle", sh.requireReservation("--user=ann"))
			openID := sh.requireReservation("--user=ann")

			migration, err := migrations.Files.ReadFile("013_time_zones.sql")
			requireNoError(t, err)
			s.StopReplica(0)
			s.Exec("DROP TABLE ration.time_zone_updates, ration.time_zone_rules")
			s.Exec(string(migration))
			s.RestartReplica(0)

			sh.assertCommand(exitDenied, "", "reserve", "--user=ann")
			sh.assertCommand(0, "Settled", "settle", openID)
			assertStatus(t, s, 2, resets[0])
			s.AdvanceClock(20 * time.Hour)
			assertStatus(t, s, 0, resets[1])
			sh.assertCommand(0, "", "audit")
		})
	}
}

func TestLoadedTimeZonesApplyOnEveryReplica(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, formatDailyPolicy("America/Vancouver"))
	s.SetTime(time.Date(2027, time.January, 15, 12, 0, 0, 0, time.UTC))
	s.AddReplica()
	sh.assertCommand(0, "Settled", "settle", sh.requireReservation("--user=ann"))
	assertStatus(t, s, 1, "2027-01-16T07:00:00Z")
	sh.assertCommand(0, "data "+policy.BuiltInZoneVersion+", in force", "timezones", "show")

	directory := writeZoneDirectory(t, "2099a", "America/Vancouver", "America/Los_Angeles")
	sh.assertCommand(0, "Loaded 1 zone of time zone data 2099a", "timezones", "load", directory)
	sh.assertCommand(0, "already in force", "timezones", "load", directory)
	sh.assertCommand(0, "data 2099a, in force", "timezones", "show")
	s.AssertRows("SELECT actor, detail->>'version' FROM ration.events WHERE kind = 'timezones'", "operator|2099a")
	s.AddReplica()
	assertStatus(t, s, 1, "2027-01-16T07:00:00Z")

	// A release without the zone leaves its rules. The next day lasts 25 hours.
	sh.assertCommand(0, "Loaded", "timezones", "load", writeZoneDirectory(t, "2099b", "Asia/Tokyo", "Asia/Tokyo"))
	s.SetTime(time.Date(2027, time.January, 16, 7, 30, 0, 0, time.UTC))
	sh.assertCommand(0, "Settled", "settle", sh.requireReservation("--user=ann"))
	s.AdvanceClock(24 * time.Hour)
	assertStatus(t, s, 1, "2027-01-17T08:00:00Z")
	sh.assertCommand(0, "Settled", "settle", sh.requireReservation("--user=ann"))
	sh.assertCommand(0, "", "audit")

	// By the built-in data, the last two calls would be on different days.
	onePerDay := strings.Replace(formatDailyPolicy("America/Vancouver"), "max: 2", "max: 1", 1)
	sh.assertCommand(0, "would have refused 1 call", "policy", "simulate", writeFile(t, "policy.yaml", onePerDay))

	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+s.Replicas[1].GetHTTPAddr()+"/metrics", nil)
	requireNoError(t, err)
	request.Header.Set("Authorization", "Bearer "+rationtest.AdminKey)
	response, err := http.DefaultClient.Do(request)
	requireNoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	requireNoError(t, err)
	if !strings.Contains(string(body), `ration_tzdata_info{version="2099b"} 1`) {
		t.Errorf("the metrics lack the version:\n%s", body)
	}
}

func TestLimitCreatedAfterALoadUsesTheNewDataAtOnce(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, "limits: {}")
	s.SetTime(time.Date(2027, time.January, 15, 12, 0, 0, 0, time.UTC))
	sh.assertCommand(0, "Loaded", "timezones", "load", writeZoneDirectory(t, "2099a", "Asia/Tokyo", "Asia/Dubai"))
	s.ApplyPolicy("limits: {monthly: {unit: requests, window: month, max: 1, timezone: Asia/Tokyo, visible: true}}")
	assertStatus(t, s, 0, "2027-01-31T20:00:00Z")

	sh.assertCommand(0, "Loaded", "timezones", "load", writeZoneDirectory(t, "2099b", "Europe/Paris", "Asia/Dubai"))
	s.ApplyPolicy("limits: {other: {unit: requests, window: month, max: 1, timezone: Europe/Paris, visible: true}}")
	sh.assertCommand(0, "Settled", "settle", sh.requireReservation("--user=ann"))
	sh.assertCommand(exitDenied, "Resets on 1 February", "reserve", "--user=ann")
}

func TestTimezonesLoadRejectsBadInput(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, "")
	const archive = "../../internal/policy/zoneinfo/2026c.zip"
	sh.assertCommand(exitFailed, "give --iana-version", "timezones", "load", archive)
	sh.assertCommand(exitFailed, "2020a is older than", "timezones", "load", archive, "--iana-version=2020a")
	sh.assertCommand(exitFailed, "has no zones", "timezones", "load", t.TempDir(), "--iana-version=2099a")
	sh.assertCommand(exitFailed, "neither a directory nor a zip file", "timezones", "load", writeFile(t, "tzdata.tar.gz", "text"))
	s.AssertRows("SELECT count(*) FROM ration.time_zone_rules", "0")
	sh.assertCommand(0, "Loaded 598 zones", "timezones", "load", archive, "--iana-version=2020a", "--force")
}

func TestVersionShowsTheBuiltInTimeZoneData(t *testing.T) {
	shell{t: t}.assertCommand(0, "tzdata "+policy.BuiltInZoneVersion, "version")
}
