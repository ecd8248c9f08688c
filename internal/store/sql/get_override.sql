-- Returns the maximum of the override in force, or null.
SELECT min(max) FROM ration.overrides WHERE limit_id = $1 AND subject = $2 AND coalesce(until > (SELECT now FROM ration.clock), true);
