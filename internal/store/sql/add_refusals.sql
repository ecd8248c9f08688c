-- Both tables are written in key order, so that replicas do not deadlock.
WITH new AS (
    SELECT r.*, (element ->> 'call_count')::bigint AS call_count,
           CASE WHEN element ->> 'has_account_plan' = 'true' THEN r.labels - 'plan' ELSE r.labels END AS sent_labels
    FROM json_array_elements($1) AS element, json_populate_record(NULL::ration.refusals, element) AS r
    WHERE ration.check_version()
), by_hour AS (
    INSERT INTO ration.refusals_by_hour AS r (hour, limit_name, reason, shadow, count, call_count)
    SELECT date_bin('1 hour', last_at, 'epoch'), limit_name, reason, shadow, sum(count), sum(call_count)
    FROM new GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
    ON CONFLICT (hour, limit_name, reason, shadow) DO UPDATE SET count = r.count + excluded.count, call_count = r.call_count + excluded.call_count
)
INSERT INTO ration.refusals AS r (user_id, minute, limit_name, reason, shadow, last_at, count, cost, used, reserved, max, retry_at, account, labels)
SELECT user_id, date_bin('1 minute', last_at, 'epoch'), limit_name, reason, shadow, last_at, count, cost, used, reserved, max, retry_at, account, sent_labels
FROM new ORDER BY 1, 2, 3, 4, 5
ON CONFLICT (user_id, minute, limit_name, reason, shadow) DO UPDATE
SET count = r.count + excluded.count, last_at = greatest(r.last_at, excluded.last_at),
    cost = excluded.cost, used = excluded.used, reserved = excluded.reserved, max = excluded.max,
    retry_at = excluded.retry_at, account = excluded.account, labels = excluded.labels;
