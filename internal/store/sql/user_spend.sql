-- What user $1 was charged from $2 up to $3: first the total, then the $4 highest
-- values of each label.
WITH sets AS (
    SELECT s.labels, sum(s.requests) AS requests, sum(s.tokens) AS tokens, sum(s.cost_nanousd) AS cost_nanousd
    FROM ration.total_spend_by_hour AS h,
    LATERAL (SELECT * FROM ration.user_spend_by_hour AS s WHERE (s.day, s.user_id, s.hour) = ((h.hour AT TIME ZONE 'UTC')::date, $1, h.hour) OFFSET 0) AS s
    WHERE h.hour >= $2 AND h.hour < $3 AND (s.requests > 0 OR s.tokens > 0 OR s.cost_nanousd > 0)
    GROUP BY 1
), ranked AS (
    SELECT '' AS label, '' AS value, sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd, 1 AS rank
    FROM sets
    UNION ALL
    SELECT l.key, l.value, sum(requests), sum(tokens), sum(cost_nanousd),
           row_number() OVER (PARTITION BY l.key ORDER BY sum(cost_nanousd) DESC, sum(tokens) DESC, sum(requests) DESC, l.value)
    FROM sets, json_each_text(labels::json) AS l
    WHERE l.key <> ''
    GROUP BY 1, 2
)
SELECT label, value, ration.saturate(requests), ration.saturate(tokens), ration.saturate(cost_nanousd)
FROM ranked
WHERE rank <= $4
ORDER BY label COLLATE "C", rank
LIMIT 200;
