package policy

import (
	"archive/zip"
	"bytes"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"strings"
	"sync"
	"time"
)

// BuiltInZoneVersion is the newest release of the IANA Time Zone Database in the binary.
const BuiltInZoneVersion = "2026c"

// zoneArchives holds the IANA Time Zone Database (public domain), as Go ships it. Replicas
// must agree on when a day ends, and time.LoadLocation prefers the machine's own files even
// to time/tzdata. Stored counters depend on every release here, so none may change. 2025c
// has only the zones that 2026c changed. docs/time-zones.md says how to add a release.
//
//go:embed zoneinfo/*.zip
var zoneArchives embed.FS

func openBuiltInZones(version string) (*zip.Reader, error) {
	data, err := zoneArchives.ReadFile("zoneinfo/" + version + ".zip")
	if err != nil {
		return nil, fmt.Errorf("time zone data %s is not in this build: %w", version, err)
	}
	return zip.NewReader(bytes.NewReader(data), int64(len(data)))
}

// builtInZone is a zone of the built-in data. Its load function reads it on first use.
type builtInZone struct {
	name string
	load func() (*time.Location, error)
}

// loadZoneIndex returns the built-in zones, keyed by their names in lower case.
var loadZoneIndex = sync.OnceValues(func() (map[string]builtInZone, error) {
	archive, err := openBuiltInZones(BuiltInZoneVersion)
	if err != nil {
		return nil, fmt.Errorf("open the time zone data: %w", err)
	}
	all := make(map[string]builtInZone, len(archive.File))
	for _, file := range archive.File {
		all[strings.ToLower(file.Name)] = builtInZone{file.Name, sync.OnceValues(func() (*time.Location, error) {
			data, err := fs.ReadFile(archive, file.Name)
			if err != nil {
				return nil, fmt.Errorf("read the time zone data: %w", err)
			}
			return time.LoadLocationFromTZData(file.Name, data)
		})}
	}
	return all, nil
})

// ParseZoneName returns the canonical spelling of an IANA name that may be in any letter case.
func ParseZoneName(name string) (string, error) {
	zone, err := loadZone(name)
	if err != nil {
		return "", err
	}
	return zone.String(), nil
}

// loadZone returns the built-in zone with the IANA name, in any letter case.
func loadZone(name string) (*time.Location, error) {
	key := strings.ToLower(strings.TrimSpace(name))
	switch key {
	case "utc":
		return time.UTC, nil
	case "local":
		return nil, fmt.Errorf("time zone %s differs from machine to machine: name one, like `Europe/Paris`", quoteText(name))
	}
	all, err := loadZoneIndex()
	if err != nil {
		return nil, err
	}
	if found, ok := all[key]; ok {
		return found.load()
	}
	return nil, fmt.Errorf("unknown time zone %s: %s", quoteText(name), suggestZone(key, all))
}

// suggestZone returns advice for an unknown zone name, which must be in lower case.
func suggestZone(unknown string, all map[string]builtInZone) string {
	names := make([]string, 0, len(all))
	for _, key := range listSortedKeys(all) {
		if path.Base(key) == strings.ReplaceAll(unknown, " ", "_") {
			return "did you mean " + quoteText(all[key].name) + "?"
		}
		// Short names such as EST are within a small edit distance of every other abbreviation.
		if strings.Contains(key, "/") {
			names = append(names, all[key].name)
		}
	}
	if name, ok := findNearest(unknown, names); ok {
		return "did you mean " + quoteText(name) + "?"
	}
	return "use `UTC` or an IANA name, like `America/New_York`"
}

// ListZoneNames returns the IANA names that a policy can use.
func ListZoneNames() ([]string, error) {
	all, err := loadZoneIndex()
	names := make([]string, 0, len(all))
	for _, z := range all {
		names = append(names, z.name)
	}
	return names, err
}

// ReadBuiltInZoneFiles is [ReadZoneFiles] for a release in the binary.
func ReadBuiltInZoneFiles(version string, names []string) (map[string][]byte, error) {
	archive, err := openBuiltInZones(version)
	if err != nil {
		return nil, err
	}
	return ReadZoneFiles(archive, names)
}

// ReadZoneFiles returns the contents of the files in names, and omits those that source lacks.
func ReadZoneFiles(source fs.FS, names []string) (map[string][]byte, error) {
	files := map[string][]byte{}
	for _, name := range names {
		if data, err := fs.ReadFile(source, name); err == nil {
			files[name] = data
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return files, nil
}

// zoneVersionPattern matches the names of IANA's releases, which sort as strings.
var zoneVersionPattern = regexp.MustCompile(`^20\d\d[a-z]{1,2}$`)

// CheckZoneData validates a release that an operator supplies as TZif files by zone name.
func CheckZoneData(version string, files map[string][]byte) error {
	if !zoneVersionPattern.MatchString(version) {
		return fmt.Errorf("version %s is not the name of an IANA release, such as `%s`", quoteText(version), BuiltInZoneVersion)
	}
	if len(files) == 0 {
		return errors.New("the data has no zones: expected TZif files with names such as `America/Vancouver`")
	}
	all, err := loadZoneIndex()
	if err != nil {
		return err
	}
	for _, name := range listSortedKeys(files) {
		if name == "" || all[strings.ToLower(name)].name != name {
			return fmt.Errorf("zone %s is not the exact name of a zone that this build knows", quoteText(name))
		}
		if err := checkZoneFile(name, files[name]); err != nil {
			return fmt.Errorf("zone %s: %w", quoteText(name), err)
		}
	}
	return nil
}

// checkZoneFile samples the UTC offset of each month, because [Window.GetBounds] assumes
// that it is less than a day.
func checkZoneFile(name string, tzif []byte) error {
	location, err := time.LoadLocationFromTZData(name, tzif)
	if err != nil {
		return fmt.Errorf("not a TZif file: %w", err)
	}
	for t := time.Date(2020, time.January, 1, 0, 0, 0, 0, time.UTC); t.Year() < 2050; t = t.AddDate(0, 1, 0) {
		if offset := time.Duration(getOffsetSeconds(t.In(location))) * time.Second; offset.Abs() >= day {
			return fmt.Errorf("the UTC offset on %s is %s, expected less than 24h", t.Format(time.DateOnly), offset)
		}
	}
	return nil
}

// ZoneHistory is every release of the time zone data that a database has used, oldest first.
//
// A calendar counter is keyed by the start of its period, so new data must not move a period
// that has started. Each replica derives the same periods from this list: the period in
// progress at an update keeps both bounds, and the next one is lengthened or shortened to
// end according to the new data.
type ZoneHistory []ZoneUpdate

// ZoneUpdate is one release of the time zone data, and when it took effect.
type ZoneUpdate struct {
	Version     string
	EffectiveAt time.Time
	LastLimitID int32                     // limits with a higher id never used earlier data
	Zones       map[string]*time.Location // a zone that is absent keeps its previous rules
}

// GetLatestUpdate returns the update that is in effect.
func (h ZoneHistory) GetLatestUpdate() ZoneUpdate {
	if len(h) == 0 {
		return ZoneUpdate{Version: BuiltInZoneVersion}
	}
	return h[len(h)-1]
}

// ResolveWindows makes the calendar windows in shapes, which are keyed by limit id, follow h.
func (h ZoneHistory) ResolveWindows(shapes map[int32]Shape) {
	for id, shape := range shapes {
		if w := &shape.Window; w.Kind == Calendar && w.Zone != time.UTC {
			*w = h.resolveWindow(id, *w)
			shapes[id] = shape
		}
	}
}

func (h ZoneHistory) resolveWindow(limitID int32, w Window) Window {
	hasEarlierRules := false
	for _, update := range h {
		zone := update.Zones[w.Zone.String()]
		if zone == nil {
			continue
		}
		previous := w
		w.Zone, w.transition = zone, nil
		if hasEarlierRules && limitID <= update.LastLimitID {
			w.transition = newZoneTransition(previous, w, update.EffectiveAt)
		}
		hasEarlierRules = true
	}
	return w
}

// zoneTransition is the one period, from start to end, that joins the periods of previous
// to those of newer data.
type zoneTransition struct {
	previous   Window
	start, end time.Time
}

func newZoneTransition(previous, next Window, effectiveAt time.Time) *zoneTransition {
	_, start := previous.GetBounds(effectiveAt)
	// The midpoint selects the same date under the new data. The period that contains start
	// could end an hour later, and would add an allowance.
	_, previousEnd := previous.GetBounds(start)
	_, end := next.GetBounds(start.Add(previousEnd.Sub(start) / 2))
	return &zoneTransition{previous, start, end}
}
