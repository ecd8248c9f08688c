-- Adds the totals of limit $1 under the periods $2 and subjects $3 to those under the subjects $4.
WITH moved AS (
    DELETE FROM ration.pruned_totals AS c
    USING unnest($2::timestamptz[], $3::text[], $4::text[]) AS k (period, old_subject, new_subject)
    WHERE (c.limit_id, c.period, c.subject) = ($1, k.period, k.old_subject)
    RETURNING c.period, k.new_subject, c.slot, c.ends_at, c.used, c.granted
)
INSERT INTO ration.pruned_totals AS c (limit_id, period, subject, slot, ends_at, used, granted)
SELECT $1, period, new_subject, slot, max(ends_at), least(sum(used), 9e18), least(sum(granted), 4e18)
FROM moved
GROUP BY period, new_subject, slot
ON CONFLICT (limit_id, period, subject, slot) DO UPDATE
SET used = least(c.used::numeric + excluded.used, 9e18), granted = least(c.granted + excluded.granted, 4e18);
