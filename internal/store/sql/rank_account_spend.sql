-- A template around a table of sums by account. Returns the total of one window, and then the
-- @count users or models that were charged the most of @unit. A refund can leave a row of zeros.
WITH spenders AS (
    SELECT CASE @by::text WHEN 'user' THEN user_id ELSE model END AS value,
           sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd, sum(price) AS price
    FROM %s AS s
    WHERE account = @account AND period = @period AND @limit = ANY (limit_ids) AND @user::text IN ('', user_id)
    GROUP BY 1
)
SELECT value, ration.saturate(requests), ration.saturate(tokens), ration.saturate(cost_nanousd), ration.saturate(price)
FROM (
    SELECT '' AS value, sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd, sum(price) AS price, 0 AS rank
    FROM spenders
    UNION ALL
    SELECT *, row_number() OVER (ORDER BY CASE @unit::text WHEN 'usd' THEN cost_nanousd WHEN 'tokens' THEN tokens ELSE requests END DESC,
                                          tokens DESC, requests DESC, value)
    FROM spenders
    WHERE value <> '' AND greatest(requests, tokens, cost_nanousd, price) > 0
) AS ranked
WHERE rank <= @count
ORDER BY rank;
