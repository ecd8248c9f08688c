-- An override in force whose setting has been pruned counts from the beginning.
WITH logged AS (
    SELECT at, xmin AS writer, detail->>'limit' AS name, detail->>'subject' AS subject, coalesce(detail->>'max', '') AS max,
           coalesce((detail->>'until')::timestamptz, 'epoch') AS until
    FROM ration.actions
    WHERE kind = 'override'
)
SELECT * FROM logged
UNION ALL
SELECT 'epoch', o.xmin, l.name, o.subject,
       CASE WHEN o.max = 9223372036854775807 THEN 'unlimited' WHEN l.unit = 'usd' THEN ration.dollars(o.max)::text ELSE o.max::text END,
       coalesce(o.until, 'epoch')
FROM ration.overrides AS o
JOIN ration.limits AS l ON l.id = o.limit_id
WHERE NOT EXISTS (SELECT FROM logged WHERE (logged.name, logged.subject) = (l.name, o.subject));
