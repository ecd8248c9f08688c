-- Each user's charges on @start_day, provided that no later day of its month has a charge.
SELECT user_id, last_day_requests, last_day_tokens, last_day_cost_nanousd
FROM ration.user_spend_by_month
WHERE month = date_trunc('month', @start_day::date::timestamp)::date AND last_day = @start_day
