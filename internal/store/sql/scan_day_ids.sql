-- Examines $7 first events of day $1 whose users come after $2, in the order of history_day_user. Returns
-- the last of those users, and the ids that were created from $3 until $4 and are not from $5 to $6.
SELECT max(user_id COLLATE "C"), array_agg(id) FILTER (WHERE id NOT BETWEEN $5 AND $6 AND created_at >= $3 AND created_at < $4)
FROM (
    SELECT id, user_id, coalesce(occurred_at, at) AS created_at
    FROM ration.history
    WHERE step = 0 AND (coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date = ($1 AT TIME ZONE 'UTC')::date AND user_id ~>~ $2
    ORDER BY user_id USING ~<~
    LIMIT $7
) AS page;
