-- The times are computed in FROM, because Citus allows SET neither now() in a COALESCE nor a stable function of a column.
UPDATE ration.alerts AS a
SET attempts = attempts + 1, first_attempt_at = coalesce(first_attempt_at, claim.at), post_at = claim.until
FROM (SELECT now() AS at, now() + $2::interval AS until) AS claim
WHERE id = ANY (ARRAY(SELECT id FROM ration.alerts WHERE id = ANY ($1) AND post_at <= now() FOR UPDATE SKIP LOCKED))
RETURNING a.*
