-- The first @count labels of @days and @months. It skips from each name to the next, where
-- DISTINCT would read every value.
WITH RECURSIVE day_names (day, label) AS (
    SELECT unnest(@days::date[]), '' COLLATE "C"
    UNION ALL
    SELECT n.day, next.label FROM day_names AS n, LATERAL (
        SELECT s.label FROM ration.label_spend_by_day AS s WHERE s.day = n.day AND s.label > n.label ORDER BY s.label LIMIT 1
    ) AS next
), month_names (month, label) AS (
    SELECT unnest(@months::date[]), '' COLLATE "C"
    UNION ALL
    SELECT n.month, next.label FROM month_names AS n, LATERAL (
        SELECT s.label FROM ration.label_spend_by_month AS s WHERE s.month = n.month AND s.label > n.label ORDER BY s.label LIMIT 1
    ) AS next
)
-- The inner limits bound the work if label names are unbounded.
SELECT DISTINCT label
FROM ((SELECT label FROM day_names LIMIT 10000) UNION ALL (SELECT label FROM month_names LIMIT 10000)) AS names
WHERE label NOT IN ('', 'user')
ORDER BY label
LIMIT @count;
