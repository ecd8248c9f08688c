-- The charges of @user from the time @start up to @end, for each value of the label @by.
SELECT value, sum(requests), sum(tokens), sum(cost_nanousd)
FROM (
    SELECT CASE @by::text WHEN 'user' THEN @user ELSE labels::json ->> @by END AS value,
           sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
    FROM (SELECT DISTINCT (hour AT TIME ZONE 'UTC')::date AS day FROM ration.total_spend_by_hour WHERE hour >= @start AND hour < @end) AS days,
    LATERAL (SELECT * FROM ration.user_spend_by_hour WHERE day = days.day AND user_id = @user OFFSET 0) AS s
    GROUP BY labels
) AS s
WHERE value IS NOT NULL
GROUP BY value
