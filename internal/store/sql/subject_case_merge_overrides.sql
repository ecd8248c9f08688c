-- Renames the overrides of limit $1 from the subjects $2 to the subjects $3. Of several for one subject,
-- it keeps the lowest maximum that is in force at time $4, and of equal ones that which lasts longest.
WITH moved AS (
    DELETE FROM ration.overrides AS o
    USING unnest($2::text[], $3::text[]) AS k (old_subject, new_subject)
    WHERE (o.limit_id, o.subject) = ($1, k.old_subject)
    RETURNING k.new_subject AS subject, o.max, o.until
), candidates AS (
    SELECT * FROM moved
    UNION ALL
    SELECT subject, max, until FROM ration.overrides WHERE limit_id = $1 AND subject = ANY ($3)
)
INSERT INTO ration.overrides (limit_id, subject, max, until)
SELECT DISTINCT ON (subject) $1, subject, max, until
FROM candidates
ORDER BY subject, (until <= $4) IS TRUE, max, until DESC NULLS FIRST
ON CONFLICT (limit_id, subject) DO UPDATE SET max = excluded.max, until = excluded.until
RETURNING subject, max, until;
