-- Calls since the hour $1, the latest first: one for each set of labels, and those of
-- user $2. It reads the first 7,000 sums of each of the days $3, 2,000 changes in the rollup
-- queue, and the latest 2,000 reservations in the expiry queue.
WITH calls AS (
    SELECT date_bin('1 hour', h.at, 'epoch') AS hour, h.user_id COLLATE "C" AS user_id,
           coalesce(h.labels, '{}') COLLATE "C" AS labels, h.actor,
           coalesce(h.tokens, 0) > 0 AS has_tokens, coalesce(h.cost_given, false) AS cost_given
    FROM (SELECT unnest(ids) AS id FROM (SELECT ids FROM ration.expiry_queue ORDER BY at DESC LIMIT 2000) AS d LIMIT 2000) AS queued,
    LATERAL (SELECT * FROM ration.history AS h WHERE h.id = queued.id AND h.step = 0 OFFSET 0) AS h
    UNION ALL
    (SELECT to_timestamp(hour_number * 3600::float8), user_id, labels, '', tokens <> 0, false FROM ration.queued_charges LIMIT 2000)
    UNION ALL
    SELECT s.hour, s.user_id, s.labels, '', s.tokens > 0, false
    FROM unnest($3::date[]) AS days (day), LATERAL (
        (SELECT * FROM ration.user_spend_by_hour AS s WHERE s.day = days.day ORDER BY s.user_id USING ~<~ LIMIT 7000)
        UNION ALL
        (SELECT * FROM ration.user_spend_by_hour AS s WHERE s.day = days.day AND s.user_id = $2::text LIMIT 7000)
    ) AS s
)
SELECT hour, user_id, labels::json, actor, has_tokens, cost_given
FROM (
    SELECT DISTINCT ON (user_id = $2, labels, actor, has_tokens, cost_given) *
    FROM calls
    WHERE hour >= $1
    ORDER BY user_id = $2, labels, actor, has_tokens, cost_given, hour DESC, user_id
) AS sample
ORDER BY user_id = $2 DESC, hour DESC, user_id
LIMIT 10000;
