-- Those of the labels $2 that have no sum on any of the days $1. ORDER BY and LIMIT
-- make each lookup one index probe.
SELECT name
FROM unnest($2::text[]) AS name
WHERE NOT EXISTS (
    SELECT FROM unnest($1::date[]) AS days (day), LATERAL (
        SELECT FROM ration.label_spend_by_day WHERE day = days.day AND label = name ORDER BY value LIMIT 1
    ) AS s
)
ORDER BY 1;
