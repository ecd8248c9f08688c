-- Adds to the sums the charges that were pruned in stored format 1. Its sums had every event outside
-- its queue, so those charges are its sums minus such events that remain. The old replicas' calls
-- change both terms equally. A negative difference means that format 1 had deleted an old sum.

-- The planner cannot estimate the events in the queue, and a nested loop over them would take quadratic time.
SET LOCAL enable_nestloop = off;
SET LOCAL jit = off;

-- Citus runs each top-level CTE in a snapshot of its own, so this one does all the reading.
WITH pruned_sums AS (
    WITH bound AS (
        -- The end of the last month with pruned charges. The alias is positional, because migration 011 renames the column.
        SELECT (date_trunc('month', cut AT TIME ZONE 'UTC' - interval '1 microsecond') + interval '1 month') AT TIME ZONE 'UTC' AS end_time
        FROM ration.pruned AS p (cut)
    ), summed_events AS NOT MATERIALIZED (
        SELECT * FROM ration.history AS h
        WHERE NOT EXISTS (SELECT FROM (SELECT unnest(ids) AS id, unnest(steps) AS step FROM ration.unfolded) AS q WHERE (q.id, q.step) = (h.id, h.step))
    ), remaining AS (
        -- The amounts are negated.
        SELECT date_bin('1 hour', coalesce(first.occurred_at, first.at), 'epoch') AS hour,
               first.user_id COLLATE "C" AS user_id, coalesce(first.labels, '{}') COLLATE "C" AS labels,
               -sum(charge.sign * (first.parent_id IS NULL)::integer) AS requests,
               -sum(charge.sign * coalesce(charge.tokens, 0)) AS tokens,
               -sum(charge.sign * coalesce(charge.cost_nanousd, 0)) AS cost_nanousd
        FROM ration.history AS first
        JOIN (
            SELECT id, 1 AS sign, tokens, cost_nanousd FROM summed_events WHERE kind IN ('settle', 'record', 'expire')
            UNION ALL
            SELECT h.id, -1, h.tokens, h.cost_nanousd
            FROM ration.history AS h JOIN summed_events AS next ON (next.id, next.step) = (h.id, h.step + 1)
            WHERE h.kind = 'expire' AND next.kind IN ('settle', 'refund', 'release')
        ) AS charge ON charge.id = first.id
        WHERE first.step = 0 AND (coalesce(first.occurred_at, first.at) AT TIME ZONE 'UTC')::date < (SELECT (end_time AT TIME ZONE 'UTC')::date FROM bound)
        GROUP BY 1, 2, 3
    )
    SELECT period, start, (start AT TIME ZONE 'UTC')::date AS day, label, value,
           sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
    FROM (
        -- As in format 1, the label "user" is the user.
        SELECT period, start, label, value, requests, tokens, cost_nanousd FROM ration.spend_by_value
        UNION ALL
        SELECT period, date_trunc(period, hour, 'UTC'), l.key, l.value, requests, tokens, cost_nanousd
        FROM remaining, jsonb_each_text(labels::jsonb || jsonb_build_object('user', user_id)) AS l, (VALUES ('day'), ('month')) AS p (period)
        UNION ALL
        SELECT 'hour', hour, NULL, NULL, requests, tokens, cost_nanousd FROM ration.spend_by_hour
        UNION ALL
        SELECT 'hour', hour, NULL, NULL, requests, tokens, cost_nanousd FROM remaining
        UNION ALL
        -- In these rows, label is the whole set of labels, and value is the user.
        SELECT 'user hour', hour, labels, user_id, requests, tokens, cost_nanousd FROM ration.spend_by_user
        UNION ALL
        SELECT 'user hour', hour, labels, user_id, requests, tokens, cost_nanousd FROM remaining
    ) AS terms
    WHERE start < (SELECT end_time FROM bound)
    GROUP BY period, start, label, value
    HAVING least(sum(requests), sum(tokens), sum(cost_nanousd)) >= 0 AND greatest(sum(requests), sum(tokens), sum(cost_nanousd)) > 0
), total_by_hour AS (
    INSERT INTO ration.total_spend_by_hour AS s (hour, requests, tokens, cost_nanousd)
    SELECT start, requests, tokens, cost_nanousd FROM pruned_sums WHERE period = 'hour'
    ON CONFLICT (hour) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
), user_by_hour AS (
    INSERT INTO ration.user_spend_by_hour AS s (day, user_id, hour, labels_hash, labels, requests, tokens, cost_nanousd)
    SELECT day, value, start, encode(substr(sha256(convert_to(label, 'UTF8')), 1, 16), 'hex')::uuid, label, requests, tokens, cost_nanousd
    FROM pruned_sums WHERE period = 'user hour' ORDER BY 1, 2
    ON CONFLICT (day, user_id, hour, labels_hash) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
), user_by_month AS (
    INSERT INTO ration.user_spend_by_month AS s (
        month, user_id, last_day, requests, tokens, cost_nanousd, last_day_requests, last_day_tokens, last_day_cost_nanousd
    )
    SELECT month, value, last_day,
           sum(requests * is_month), sum(tokens * is_month), sum(cost_nanousd * is_month),
           sum(requests * is_last_day), sum(tokens * is_last_day), sum(cost_nanousd * is_last_day)
    FROM (
        SELECT *, max(day) OVER user_month AS last_day,
               (period = 'month')::integer AS is_month, (period = 'day' AND day = max(day) OVER user_month)::integer AS is_last_day
        FROM (SELECT *, date_trunc('month', day::timestamp)::date AS month FROM pruned_sums WHERE label = 'user') AS by_user
        WINDOW user_month AS (PARTITION BY month, value)
    ) AS by_user
    GROUP BY 1, 2, 3
    ON CONFLICT (month, user_id) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd,
        last_day = greatest(s.last_day, excluded.last_day),
        last_day_requests = ration.merge_last_day(s.last_day, s.last_day_requests, excluded.last_day, excluded.last_day_requests),
        last_day_tokens = ration.merge_last_day(s.last_day, s.last_day_tokens, excluded.last_day, excluded.last_day_tokens),
        last_day_cost_nanousd = ration.merge_last_day(s.last_day, s.last_day_cost_nanousd, excluded.last_day, excluded.last_day_cost_nanousd)
), label_by_day AS (
    INSERT INTO ration.label_spend_by_day AS s (day, label, value, requests, tokens, cost_nanousd)
    SELECT day, label, value, requests, tokens, cost_nanousd FROM pruned_sums WHERE period = 'day' AND label <> 'user'
    ON CONFLICT (day, label, value) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
)
-- Format 1 did not sum a label's values by model.
INSERT INTO ration.label_spend_by_month AS s (month, label, value, model, requests, tokens, cost_nanousd)
SELECT day, label, value, CASE label WHEN 'model' THEN value ELSE '(unknown)' END, requests, tokens, cost_nanousd
FROM pruned_sums WHERE period = 'month' AND label <> 'user'
ON CONFLICT (month, label, value, model) DO UPDATE
SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd;
