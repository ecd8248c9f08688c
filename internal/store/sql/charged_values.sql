-- The first 1,000 values of label $2 on each of the days $1.
SELECT DISTINCT s.value
FROM unnest($1::date[]) AS days (day), LATERAL (
    SELECT value FROM ration.label_spend_by_day WHERE day = days.day AND label = $2 ORDER BY value LIMIT 1000
) AS s
ORDER BY 1;
