-- Examines $7 counters of limit $1 after the key ($2, $3) and before the period $4. Deletes those that
-- had ended by $5, unless $6. Returns their count, the count of those examined, the last key, and
-- the JSON for keep_allocations.sql, or null. Citus refuses an INSERT in the same statement.
WITH page AS (
    -- What a rolling or first-use window had reserved has expired with its slots, even if the row still shows it.
    SELECT ctid, period, subject, ends_at <= $5 AND (reserved = 0 OR length(timeline) > 24) AS has_ended
    FROM ration.counters
    WHERE limit_id = $1 AND (period, subject) > ($2, $3) AND period < $4
    ORDER BY period, subject
    LIMIT $7
), last AS (
    SELECT period, subject FROM page ORDER BY period DESC, subject DESC LIMIT 1
), deleted AS (
    -- A row that has been updated since has another ctid, so it is not deleted.
    DELETE FROM ration.counters WHERE NOT $6 AND ctid = ANY (ARRAY(
        SELECT ctid FROM ration.counters WHERE ctid = ANY (ARRAY(SELECT ctid FROM page WHERE has_ended)) FOR UPDATE SKIP LOCKED
    )) RETURNING account, limit_id, period, ends_at, used, allocations
), kept AS (
    SELECT account, limit_id, period, min(ends_at) AS ends_at,
           coalesce(sum(ration.sum_allocations(allocations, used, true)), 0) AS credit,
           coalesce(sum(ration.sum_allocations(allocations, used, false)), 0) AS overage
    FROM deleted
    WHERE account IS NOT NULL AND EXISTS (SELECT FROM ration.limits WHERE id = $1 AND "window" LIKE 'billing%')
    GROUP BY account, limit_id, period
)
SELECT CASE WHEN $6 THEN (SELECT count(*) FROM page WHERE has_ended) ELSE (SELECT count(*) FROM deleted) END,
       (SELECT count(*) FROM page), coalesce((SELECT period FROM last), $2), coalesce((SELECT subject FROM last), $3),
       (SELECT json_agg(kept)::text FROM kept);
