-- Examines $5 counters of limit $1 after the key ($2, $3), and deletes those that have been idle
-- since before $4. A counter with no end is idle from its last write, whose time is its revision.
WITH page AS (
    SELECT period, subject
    FROM ration.counters
    WHERE limit_id = $1 AND (period, subject) > ($2, $3)
    ORDER BY period, subject
    LIMIT $5
), last AS (
    SELECT * FROM page ORDER BY period DESC, subject DESC LIMIT 1
), deleted AS (
    DELETE FROM ration.counters
    WHERE ctid = ANY (ARRAY(
        SELECT ctid
        FROM ration.counters
        WHERE limit_id = $1 AND (period, subject) > ($2, $3)
          AND (period, subject) <= ((SELECT period FROM last), (SELECT subject FROM last))
          AND (reserved = 0 OR length(timeline) > 24) -- a hold in a slot expires with the slot
          AND (ends_at IS NOT NULL OR used = 0)
          AND greatest(ends_at, to_timestamp(revision / 1e6)) < $4
        FOR UPDATE SKIP LOCKED
    ))
)
SELECT (SELECT count(*) FROM page), coalesce((SELECT period FROM last), $2), coalesce((SELECT subject FROM last), $3)
WHERE ration.check_version();
