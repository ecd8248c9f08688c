-- The charges from $1 up to $2.
SELECT ration.saturate(sum(requests)), ration.saturate(sum(tokens)), ration.saturate(sum(cost_nanousd))
FROM ration.total_spend_by_hour
WHERE hour >= $1 AND hour < $2;
