package store

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// LoadZoneHistory returns every update of the time zone data, with the zones that limits use.
func (s *Store) LoadZoneHistory(ctx context.Context, limits []*policy.Limit) (history policy.ZoneHistory, err error) {
	shapes := make([]policy.Shape, len(limits))
	for i, l := range limits {
		shapes[i] = l.Shape
	}
	err = s.transact(ctx, func(tx pgx.Tx) error {
		history, err = s.readZoneHistory(ctx, tx, listZoneNames(slices.Values(shapes)))
		return err
	})
	return history, err
}

// listZoneNames returns the distinct zones other than UTC of the calendar windows in shapes.
func listZoneNames(shapes iter.Seq[policy.Shape]) (names []string) {
	for shape := range shapes {
		if w := shape.Window; w.Kind == policy.Calendar && w.Zone != time.UTC && !slices.Contains(names, w.Zone.String()) {
			names = append(names, w.Zone.String())
		}
	}
	return names
}

func (s *Store) readZoneHistory(ctx context.Context, db executor, zoneNames []string) (policy.ZoneHistory, error) {
	rows, _ := db.Query(ctx, s.loadSQL("list_time_zone_updates"), zoneNames)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (u policy.ZoneUpdate, err error) {
		var builtIn bool
		var files map[string][]byte
		err = row.Scan(&u.Version, &builtIn, &u.EffectiveAt, &u.LastLimitID, &files)
		if err == nil && builtIn && len(zoneNames) > 0 {
			files, err = policy.ReadBuiltInZoneFiles(u.Version, zoneNames)
		}
		u.Zones = make(map[string]*time.Location, len(files))
		for name, tzif := range files {
			if u.Zones[name], err = time.LoadLocationFromTZData(name, tzif); err != nil {
				return u, fmt.Errorf("zone %s of time zone data %s: %w", name, u.Version, err)
			}
		}
		return u, err
	})
}

// UpdateTimeZones puts a release of the time zone data in force on every replica. files are
// TZif files by zone name. Without force, the version in force changes nothing and an older
// one is an error.
func (s *Store) UpdateTimeZones(ctx context.Context, version string, files map[string][]byte, force bool, actor string) (changed bool, err error) {
	if err := policy.CheckZoneData(version, files); err != nil {
		return false, &quota.Error{Code: quota.Invalid, Reason: "INVALID_TIME_ZONES", Message: err.Error()}
	}
	err = s.changeRules(ctx, func(tx pgx.Tx) error {
		history, err := s.readZoneHistory(ctx, tx, nil)
		if err != nil {
			return err
		}
		switch current := history.GetLatestUpdate().Version; {
		case version == current && !force:
			return errUnchanged
		case version < current && !force:
			message := fmt.Sprintf("time zone data %s is older than %s, which is in force: supply a newer release, or use force", version, current)
			return &quota.Error{Code: quota.Precondition, Reason: "TIME_ZONES_OLDER", Message: message}
		}
		if _, err := tx.Exec(ctx, s.loadSQL("add_time_zone_update"), version); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, s.loadSQL("add_time_zone_rules"), files); err != nil {
			return err
		}
		changed = true
		return logAction(ctx, s, tx, "timezones", actor, map[string]any{"version": version, "zone_count": len(files)})
	})
	return changed && err == nil, err
}
