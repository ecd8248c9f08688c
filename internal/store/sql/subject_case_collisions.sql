-- Returns the counters of limit $1 that would share a key if, in the periods $2, the subjects $3 became $4.
WITH changes AS (
    SELECT * FROM unnest($2::timestamptz[], $3::text[], $4::text[]) AS k (period, old_subject, new_subject)
), keys AS (
    SELECT period, old_subject AS subject, new_subject FROM changes
    UNION
    SELECT period, new_subject, new_subject FROM changes
)
SELECT period, subject, revision, used, reserved, max, granted, timeline, memo
FROM (
    SELECT c.*, count(*) OVER (PARTITION BY k.period, k.new_subject) AS row_count
    FROM keys AS k,
    LATERAL (SELECT * FROM ration.counters AS c WHERE (c.limit_id, c.period, c.subject) = ($1, k.period, k.subject) OFFSET 0) AS c
) AS found
WHERE row_count > 1;
