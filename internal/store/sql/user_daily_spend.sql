-- The charges of user $1 by day and model from time $2 on, out of its $3 latest rows; and whether it has that many.
WITH sums AS (
    SELECT s.*
    FROM (SELECT DISTINCT (hour AT TIME ZONE 'UTC')::date AS day FROM ration.total_spend_by_hour WHERE hour >= $2 ORDER BY 1 DESC) AS days,
    LATERAL (SELECT * FROM ration.user_spend_by_hour WHERE day = days.day AND user_id = $1 OFFSET 0) AS s
    ORDER BY days.day DESC
    LIMIT $3
)
SELECT day::timestamp AT TIME ZONE 'UTC', coalesce(labels::json ->> 'model', ''),
       ration.saturate(sum(requests)), ration.saturate(sum(tokens)), ration.saturate(sum(cost_nanousd)), (SELECT count(*) FROM sums) = $3
FROM sums
GROUP BY 1, 2;
