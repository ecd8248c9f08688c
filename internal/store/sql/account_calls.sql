-- The $7 newest calls since time $3 of the users $4 whose label $1 is $2; only open ones if $6. For each user and
-- day it examines $5 rows. The range of one user makes the scan run backward, from the latest pages of the table.
SELECT h.id
FROM (
    SELECT day FROM ration.history_days
    WHERE day >= (CASE WHEN $6::boolean THEN (SELECT min(created_at) FROM ration.expiry_queue) ELSE $3 END AT TIME ZONE 'UTC')::date
    ORDER BY day DESC
) AS d,
LATERAL (
    SELECT h.* FROM unnest($4::text[]) AS users (user_id),
    LATERAL (
        SELECT coalesce(occurred_at, at) AS created_at, id, kind, labels
        FROM ration.history
        WHERE step = 0 AND (coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date = d.day AND user_id ~>=~ users.user_id AND user_id ~<=~ users.user_id
        ORDER BY user_id USING ~>~
        LIMIT $5
    ) AS h
    WHERE h.kind IN ('reserve', 'record') AND h.labels::json ->> $1::text = $2
      AND (NOT $6 OR h.created_at >= (SELECT min(created_at) FROM ration.expiry_queue)
                     AND (SELECT expires_at IS NOT NULL FROM ration.history WHERE id = h.id ORDER BY step DESC LIMIT 1))
    ORDER BY h.created_at DESC, h.id DESC
    LIMIT $7
) AS h
ORDER BY d.day DESC, h.created_at DESC, h.id DESC
LIMIT $7;
