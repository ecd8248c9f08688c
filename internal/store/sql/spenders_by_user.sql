-- Each user's charges in @days and @months.
SELECT user_id, sum(requests), sum(tokens), sum(cost_nanousd)
FROM (
    SELECT user_id COLLATE "C", requests, tokens, cost_nanousd FROM ration.user_spend_by_hour WHERE day = ANY (@days)
    UNION ALL
    SELECT user_id, requests, tokens, cost_nanousd FROM ration.user_spend_by_month WHERE month = ANY (@months)
) AS s
GROUP BY user_id
