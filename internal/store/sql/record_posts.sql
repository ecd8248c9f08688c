-- The times are computed in FROM, because Citus does not allow now() inside a CASE of SET.
UPDATE ration.alerts AS a
SET delivered_at = p.delivered_at, post_at = p.post_at, failure = p.failure
FROM (
    SELECT id, failure,
           CASE WHEN failure IS NULL THEN now() END AS delivered_at,
           CASE WHEN retry_in_ns > 0 THEN now() + make_interval(secs => retry_in_ns / 1e9) END AS post_at
    FROM json_to_recordset($1) AS posts (id uuid, failure text, retry_in_ns bigint)
) AS p
WHERE a.id = p.id AND a.delivered_at IS NULL
