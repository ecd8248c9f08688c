INSERT INTO ration.time_zone_updates (id, version, built_in, effective_at, last_limit_id)
SELECT (SELECT max(id) + 1 FROM ration.time_zone_updates), $1, false, now, (SELECT coalesce(max(id), 0) FROM ration.limits)
FROM ration.clock
