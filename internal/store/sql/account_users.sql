-- The $4 users that were charged most recently since time $3 for account $2, whose label is $1, out of
-- 5,000 sums of its latest windows. A user whose only call is still open has no charge, so the
-- oldest entries of the expiry queue are examined too.
SELECT user_id
FROM (
    SELECT user_id, last_day
    FROM (
        SELECT user_id, last_day, limit_ids FROM ration.account_spend_by_user
        WHERE account = $2 AND period > $3::timestamptz - interval '367 days'
        ORDER BY period DESC
        LIMIT 5000
    ) AS sums
    WHERE last_day >= ($3 AT TIME ZONE 'UTC')::date AND 0 = ANY (limit_ids)
    UNION ALL
    SELECT h.user_id COLLATE "C", 'infinity'
    FROM (SELECT unnest(ids) AS id FROM (SELECT ids FROM ration.expiry_queue ORDER BY created_at LIMIT 1000) AS oldest LIMIT 1000) AS queued,
    LATERAL (SELECT user_id, labels FROM ration.history WHERE (id, step) = (queued.id, 0) OFFSET 0) AS h
    WHERE h.labels::json ->> $1 = $2
) AS users
GROUP BY user_id
ORDER BY max(last_day) DESC, user_id
LIMIT $4;
