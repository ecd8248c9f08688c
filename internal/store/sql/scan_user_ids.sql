-- Returns the ids of day $1 and user $2 that were created from $3 until $4 and are not from $5 to $6.
-- An empty $2 means no user. The planner knows $2, so it removes one branch and uses history_day_user.
SELECT id
FROM ration.history
WHERE step = 0 AND (coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date = ($1 AT TIME ZONE 'UTC')::date
  AND CASE WHEN $2 = '' THEN user_id IS NULL ELSE user_id = $2 END
  AND id NOT BETWEEN $5 AND $6 AND coalesce(occurred_at, at) >= $3 AND coalesce(occurred_at, at) < $4;
