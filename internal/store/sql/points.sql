-- The charges and refused calls from $1 up to $2, in intervals of $3 hours.
SELECT start, ration.saturate(s.requests), ration.saturate(s.tokens), ration.saturate(s.cost_nanousd), ration.saturate(r.count)
FROM make_interval(hours => $3) AS step,
generate_series($1::timestamptz, $2::timestamptz - step, step) AS start,
LATERAL (
    SELECT sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
    FROM ration.total_spend_by_hour WHERE hour >= start AND hour < start + step
) AS s,
LATERAL (SELECT sum(call_count) AS count FROM ration.refusals_by_hour WHERE hour >= start AND hour < start + step) AS r
ORDER BY start;
