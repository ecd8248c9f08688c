-- The first $2 users that start with $1. No table lists users, so each step takes the lowest
-- id from three indexes. Appending chr(1) gives the next possible id, since none contains NUL.
WITH RECURSIVE months AS MATERIALIZED (
    SELECT DISTINCT date_trunc('month', hour AT TIME ZONE 'UTC')::date AS month FROM ration.total_spend_by_hour
), matches (position, user_id, lower_bound) AS (
    SELECT 0, NULL::text COLLATE "C", $1::text COLLATE "C"
    UNION ALL
    SELECT position + 1, next.user_id, next.user_id || chr(1)
    FROM matches, LATERAL (
        SELECT min(user_id) AS user_id FROM (
            SELECT (SELECT min(user_id) FROM ration.user_spend_by_month WHERE month = months.month AND user_id >= lower_bound) AS user_id
            FROM months
            UNION ALL
            SELECT min(user_id) FROM ration.refusals WHERE user_id >= lower_bound
            UNION ALL
            SELECT (
                SELECT user_id FROM ration.history
                WHERE step = 0 AND (coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date = (SELECT (now AT TIME ZONE 'UTC')::date FROM ration.clock) - age
                  AND user_id ~>=~ lower_bound COLLATE "default"
                ORDER BY user_id USING ~<~ LIMIT 1
            ) COLLATE "C"
            FROM generate_series(0, 1) AS age
        ) AS candidates
    ) AS next
    WHERE position < $2 AND starts_with(next.user_id, $1)
)
SELECT user_id FROM matches WHERE position > 0 ORDER BY position;
