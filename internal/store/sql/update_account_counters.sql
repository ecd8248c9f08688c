-- Sets the end and the maximum of each counter of an account, limit and window start. A null leaves
-- that column as it is, and so does an override that is in force at $6 for the maximum.
WITH changes AS (
    SELECT c.limit_id, c.period, c.subject, w.ends_at, CASE WHEN NOT EXISTS (
        SELECT FROM ration.overrides AS o WHERE (o.limit_id, o.subject) = (c.limit_id, c.subject) AND coalesce(o.until > $6, true)
    ) THEN w.max END AS max
    FROM unnest($1::text[], $2::integer[], $3::timestamptz[], $4::timestamptz[], $5::bigint[]) AS w (account, limit_id, period, ends_at, max),
    LATERAL (
        SELECT * FROM ration.counters AS c
        WHERE (c.account, c.limit_id, c.period) = (w.account COLLATE "C", w.limit_id, w.period) AND (c.ends_at <> w.ends_at OR c.max <> w.max)
        OFFSET 0
    ) AS c
)
UPDATE ration.counters AS c SET ends_at = coalesce(d.ends_at, c.ends_at), max = coalesce(d.max, c.max)
FROM changes AS d
WHERE c.account = ANY ($1) AND (c.limit_id, c.period, c.subject) = (d.limit_id, d.period, d.subject)
