-- Adds to the sums what the events of stored format 1 from $1 up to $2 changed in the charges.
WITH deltas AS (
    SELECT date_bin('1 hour', coalesce(first.occurred_at, first.at), 'epoch') AS hour,
           first.user_id COLLATE "C" AS user_id, first.labels COLLATE "C" AS labels, first.actor COLLATE "C" AS actor,
           sum(charge.sign * (first.parent_id IS NULL)::integer) AS requests,
           sum(charge.sign * coalesce(charge.tokens, 0)) AS tokens,
           sum(charge.sign * coalesce(charge.cost_nanousd, 0)) AS cost_nanousd
    FROM ration.history AS event,
    LATERAL (
        SELECT 1 AS sign, event.tokens, event.cost_nanousd WHERE event.kind IN ('settle', 'record', 'expire')
        UNION ALL
        -- An event replaces the charge of an expiry before it, and an expiry is never the first event.
        SELECT -1, h.tokens, h.cost_nanousd FROM ration.history AS h
        WHERE event.step >= 2 AND (h.id, h.step) = (event.id, event.step - 1) AND h.kind = 'expire'
        OFFSET 0
    ) AS charge,
    LATERAL (SELECT * FROM ration.history AS h WHERE (h.id, h.step) = (event.id, 0) OFFSET 0) AS first
    WHERE event.at >= $1 AND event.at < $2 AND event.kind IN ('settle', 'record', 'expire', 'refund', 'release')
    GROUP BY 1, 2, 3, 4
), charges AS (
    SELECT (hour AT TIME ZONE 'UTC')::date AS day, date_trunc('month', hour AT TIME ZONE 'UTC')::date AS month, hour, user_id,
           CASE WHEN actor = '' OR labels::json -> 'caller' IS NOT NULL THEN coalesce(labels, '{}')
                ELSE coalesce(left(labels, -1) || ',', '{') || '"caller":' || to_json(actor)::text || '}' END AS labels,
           sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
    FROM deltas
    GROUP BY hour, user_id, 5
), total_by_hour AS (
    INSERT INTO ration.total_spend_by_hour AS s (hour, requests, tokens, cost_nanousd)
    SELECT hour, sum(requests), sum(tokens), sum(cost_nanousd) FROM charges GROUP BY 1
    ON CONFLICT (hour) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
), user_by_hour AS (
    INSERT INTO ration.user_spend_by_hour AS s (day, user_id, hour, labels_hash, labels, requests, tokens, cost_nanousd)
    SELECT day, user_id, hour, encode(substr(sha256(convert_to(labels, 'UTF8')), 1, 16), 'hex')::uuid, labels, requests, tokens, cost_nanousd
    FROM charges ORDER BY 1, 2
    ON CONFLICT (day, user_id, hour, labels_hash) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
), user_by_month AS (
    INSERT INTO ration.user_spend_by_month AS s (
        month, user_id, last_day, requests, tokens, cost_nanousd, last_day_requests, last_day_tokens, last_day_cost_nanousd
    )
    SELECT month, user_id, last_day, sum(requests), sum(tokens), sum(cost_nanousd),
           sum(requests) FILTER (WHERE day = last_day), sum(tokens) FILTER (WHERE day = last_day), sum(cost_nanousd) FILTER (WHERE day = last_day)
    FROM (SELECT *, max(day) OVER (PARTITION BY month, user_id) AS last_day FROM charges) AS c
    GROUP BY 1, 2, 3 ORDER BY 1, 2
    ON CONFLICT (month, user_id) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd,
        last_day = greatest(s.last_day, excluded.last_day),
        last_day_requests = ration.merge_last_day(s.last_day, s.last_day_requests, excluded.last_day, excluded.last_day_requests),
        last_day_tokens = ration.merge_last_day(s.last_day, s.last_day_tokens, excluded.last_day, excluded.last_day_tokens),
        last_day_cost_nanousd = ration.merge_last_day(s.last_day, s.last_day_cost_nanousd, excluded.last_day, excluded.last_day_cost_nanousd)
), label_charges AS (
    SELECT day, month, l.key COLLATE "C" AS label, l.value COLLATE "C" AS value, coalesce(labels ->> 'model', '') COLLATE "C" AS model,
           sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
    FROM (
        SELECT day, month, labels::jsonb AS labels, sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
        FROM charges GROUP BY day, month, charges.labels OFFSET 0
    ) AS c, jsonb_each_text(labels) AS l
    GROUP BY 1, 2, 3, 4, 5
), label_by_day AS (
    INSERT INTO ration.label_spend_by_day AS s (day, label, value, requests, tokens, cost_nanousd)
    SELECT day, label, value, sum(requests), sum(tokens), sum(cost_nanousd) FROM label_charges GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    ON CONFLICT (day, label, value) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
)
INSERT INTO ration.label_spend_by_month AS s (month, label, value, model, requests, tokens, cost_nanousd)
SELECT month, label, value, model, sum(requests), sum(tokens), sum(cost_nanousd) FROM label_charges GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
ON CONFLICT (month, label, value, model) DO UPDATE
SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd;
