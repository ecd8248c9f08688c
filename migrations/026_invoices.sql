-- Credit and invoices, as the documented views show them.

-- Returns how much of a counter's total credit pays for, or else how much is overage, as
-- credit.Stack.Split does. It is null for a counter without allocations.
CREATE FUNCTION ration.sum_allocations(allocations bigint[], total bigint, is_credit boolean) RETURNS numeric
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN (
    SELECT sum(greatest(0, least(total, allocations[n + 3]) - allocations[n + 1]))
    FROM generate_series(1, cardinality(allocations), 2) AS n
    WHERE CASE WHEN is_credit THEN allocations[n] > 1 ELSE allocations[n] = 1 END
);

CREATE VIEW ration.credits AS
SELECT l.name AS limit_name, c.subject, c.id, c.granted_at, c.until, c.revoked_at,
       trim_scale(unit.scale * c.amount) AS amount,
       trim_scale(unit.scale * c.allocated) AS allocated,
       trim_scale(unit.scale * CASE WHEN c.revoked_at IS NULL AND coalesce(c.until > (SELECT now FROM ration.clock), true)
                                    THEN c.amount - c.allocated ELSE 0 END) AS remaining,
       l.unit
FROM ration.credit_balances AS c
JOIN ration.limits AS l ON l.id = c.limit_id
CROSS JOIN LATERAL (SELECT CASE l.unit WHEN 'usd' THEN ration.dollars(1) ELSE 1 END AS scale) AS unit;
COMMENT ON VIEW ration.credits IS 'One row per credit that was ever granted.';
COMMENT ON COLUMN ration.credits.allocated IS 'What calls have used or hold, in all windows together.';
COMMENT ON COLUMN ration.credits.remaining IS 'amount - allocated; zero once it has expired or was revoked.';

-- The price comes from the sums, which have no adjustments. Its split comes from the counters, where
-- the allocations above used are those of open reservations. A correction that follows the prune of
-- its counter moves no allocation, so the split is capped at the price.
CREATE VIEW ration.invoice_amounts AS
SELECT account, limit_id, period, min(ends_at) AS ends_at,
       sum(requests)::bigint AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd, sum(price) AS price,
       least(coalesce(sum(credit), 0), sum(price)) AS credit,
       least(coalesce(sum(overage), 0), greatest(0, sum(price) - coalesce(sum(credit), 0))) AS overage,
       sum(reserved) AS reserved
FROM (
    SELECT account, limit_id, period, requests, tokens, cost_nanousd, price,
           NULL::timestamptz AS ends_at, NULL::numeric AS credit, NULL::numeric AS overage, 0::bigint AS reserved
    FROM ration.account_spend_by_day, unnest(limit_ids) AS limit_id
    UNION ALL
    SELECT account, limit_id, period, requests, tokens, cost_nanousd, price, NULL, NULL, NULL, 0
    FROM ration.queued_account_spend, unnest(limit_ids) AS limit_id
    UNION ALL
    SELECT account, limit_id, period, 0, 0, 0, 0, ends_at,
           ration.sum_allocations(allocations, used, true), ration.sum_allocations(allocations, used, false), reserved
    FROM ration.counters WHERE account IS NOT NULL
    UNION ALL
    SELECT account, limit_id, period, 0, 0, 0, 0, ends_at, credit, overage, 0 FROM ration.pruned_allocations
) AS parts
GROUP BY account, limit_id, period;
COMMENT ON VIEW ration.invoice_amounts IS 'Internal: ration.invoices in the units that are stored. Select a billing limit.';

CREATE VIEW ration.invoices AS
SELECT i.account, l.name AS limit_name, i.period AS window_start, i.ends_at AS window_end,
       i.requests, i.tokens, ration.dollars(i.cost_nanousd) AS cost_usd,
       trim_scale(unit.scale * i.price) AS price,
       CASE l.unit WHEN 'usd' THEN ration.dollars(i.price - i.cost_nanousd) END AS margin_usd,
       trim_scale(unit.scale * (i.price - i.credit - i.overage)) AS allowance,
       trim_scale(unit.scale * i.credit) AS credit,
       trim_scale(unit.scale * i.overage) AS overage,
       trim_scale(unit.scale * i.reserved) AS reserved,
       l.unit
FROM ration.invoice_amounts AS i
JOIN ration.limits AS l ON l.id = i.limit_id AND l."window" LIKE 'billing%'
CROSS JOIN LATERAL (SELECT CASE l.unit WHEN 'usd' THEN ration.dollars(1) ELSE 1 END AS scale) AS unit
WHERE greatest(i.requests, i.tokens, i.cost_nanousd, i.price, i.reserved) > 0;
COMMENT ON VIEW ration.invoices IS 'What each account was charged on each billing limit in each window. It is never pruned.';
COMMENT ON COLUMN ration.invoices.price IS 'What the limit counted, with its markup and without adjustments: allowance + credit + overage.';
COMMENT ON COLUMN ration.invoices.reserved IS 'What open reservations still hold. It is in no other column.';
