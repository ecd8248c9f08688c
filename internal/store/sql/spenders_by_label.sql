-- The charges of each value of the label @by in @days and @months.
SELECT value, sum(requests), sum(tokens), sum(cost_nanousd)
FROM (
    SELECT value, requests, tokens, cost_nanousd FROM ration.label_spend_by_day WHERE day = ANY (@days) AND label = @by
    UNION ALL
    SELECT value, requests, tokens, cost_nanousd FROM ration.label_spend_by_month WHERE month = ANY (@months) AND label = @by
) AS s
GROUP BY value
