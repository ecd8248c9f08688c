-- A template around spenders_by_label.sql or spenders_of_user.sql: the first 1,000 values. A child
-- that used only an item has a sum of zeros, so such sums are kept.
SELECT @by::text, value, requests::bigint, ration.saturate(tokens), ration.saturate(cost_nanousd)
FROM (%s) AS spenders (value, requests, tokens, cost_nanousd)
ORDER BY tokens DESC, requests DESC, value COLLATE "C"
LIMIT 1000;
