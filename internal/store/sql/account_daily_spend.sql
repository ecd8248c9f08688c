-- The charges of account $1 by day and model from time $2 on. No billing window is longer than 367 days.
SELECT day::timestamp AT TIME ZONE 'UTC', model, ration.saturate(sum(requests)), ration.saturate(sum(tokens)), ration.saturate(sum(cost_nanousd))
FROM ration.account_spend_by_day
WHERE account = $1 AND period > $2::timestamptz - interval '367 days' AND day >= ($2 AT TIME ZONE 'UTC')::date AND 0 = ANY (limit_ids)
GROUP BY 1, 2;
