-- Returns the windows in which the accounts $1 have a counter that had not ended at $4. They are
-- of the limits $2, and start no earlier than the parallel times $3.
SELECT c.account, c.limit_id, c.period
FROM unnest($1::text[]) AS requested (id), unnest($2::integer[], $3::timestamptz[]) AS l (id, first_start), LATERAL (
    SELECT DISTINCT account, limit_id, period FROM ration.counters
    WHERE account = requested.id COLLATE "C" AND limit_id = l.id AND period >= l.first_start AND coalesce(ends_at > $4, true)
) AS c
