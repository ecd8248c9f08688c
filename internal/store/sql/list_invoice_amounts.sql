SELECT account, period, requests, ration.saturate(tokens), ration.saturate(cost_nanousd), ration.saturate(price),
       ration.saturate(price - credit - overage), ration.saturate(credit), ration.saturate(overage), ration.saturate(reserved)
FROM ration.invoice_amounts
WHERE account BETWEEN $1 AND $5 AND limit_id = $2 AND period >= $3 AND period < $4
ORDER BY account, period;
