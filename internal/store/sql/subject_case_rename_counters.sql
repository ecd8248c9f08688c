-- In the periods $2 of limit $1, renames the subjects $3 to $4. OFFSET 0 forces one index lookup
-- for each key, where a join could scan all the rows of the limit for every page.
UPDATE ration.counters AS c
SET subject = found.new_subject
FROM (
    SELECT existing.ctid AS row_id, k.new_subject
    FROM unnest($2::timestamptz[], $3::text[], $4::text[]) AS k (period, old_subject, new_subject),
    LATERAL (SELECT ctid FROM ration.counters WHERE (limit_id, period, subject) = ($1, k.period, k.old_subject) OFFSET 0) AS existing
) AS found
WHERE c.ctid = found.row_id;
