-- Each user's charges in the month @start_day.
SELECT user_id, requests, tokens, cost_nanousd FROM ration.user_spend_by_month WHERE month = @start_day
