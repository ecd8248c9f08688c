SELECT limit_name, reason, shadow, ration.saturate(sum(count))
FROM ration.refusals_by_hour
WHERE hour >= $1 AND hour < $2
GROUP BY 1, 2, 3
ORDER BY 4 DESC, 1, 2, 3
LIMIT 200;
