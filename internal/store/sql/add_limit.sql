INSERT INTO ration.limits (id, name, per, unit, "window", length, timezone, reset_day, token_weights)
SELECT coalesce(max(id), 0) + 1, $1, coalesce($2::text[], '{}'), $3, $4, nullif($5::interval, '0'), $6, $7, $8::bigint[]
FROM ration.limits;
