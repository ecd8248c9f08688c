-- Deletes up to $1 rows of each table that are too old at time $2, and says whether either had that many.
WITH refusals AS (
    DELETE FROM ration.refusals WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ration.refusals WHERE minute < $2::timestamptz - interval '30 days'
        ORDER BY minute LIMIT $1 FOR UPDATE SKIP LOCKED
    )) RETURNING true
), refusals_by_hour AS (
    DELETE FROM ration.refusals_by_hour WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ration.refusals_by_hour WHERE hour < $2::timestamptz - interval '2 years'
        ORDER BY hour LIMIT $1 FOR UPDATE SKIP LOCKED
    )) RETURNING true
)
SELECT $1 IN ((SELECT count(*) FROM refusals), (SELECT count(*) FROM refusals_by_hour))
WHERE ration.check_version();
