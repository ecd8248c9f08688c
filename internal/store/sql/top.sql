-- A template around one of the queries spenders_*.sql: the @count values that were charged
-- the most of @unit. A refund can leave a row of zeros.
SELECT @by::text, value, requests::bigint, ration.saturate(tokens), ration.saturate(cost_nanousd)
FROM (
    SELECT *
    FROM (%s) AS spenders (value, requests, tokens, cost_nanousd)
    WHERE requests > 0 OR tokens > 0 OR cost_nanousd > 0
    ORDER BY CASE @unit::text WHEN 'usd' THEN cost_nanousd WHEN 'tokens' THEN tokens ELSE requests END DESC, value COLLATE "C"
    LIMIT @count
) AS top;
