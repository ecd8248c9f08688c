-- A row with a timeline is stored as of its last call, and shown as of now.
CREATE OR REPLACE VIEW ration.usage AS
SELECT l.name AS limit_name,
       c.subject,
       CASE WHEN l."window" LIKE 'first-use%' THEN c.ends_at - l.length
            WHEN l."window" LIKE 'rolling%' THEN clock.now - l.length
            ELSE nullif(c.period, 'epoch') END AS window_start,
       CASE WHEN l."window" LIKE 'rolling%' THEN clock.now
            WHEN l."window" NOT LIKE 'refill%' THEN c.ends_at END AS window_end,
       trim_scale(unit.scale * CASE
           WHEN l."window" LIKE 'rolling%' THEN coalesce(live.used, 0)
           WHEN l."window" LIKE 'refill%' THEN (
               WITH levels AS (SELECT * FROM json_to_recordset(c.memo -> 'levels') AS level (rate bigint, used bigint, carry bigint))
               SELECT sum(greatest(0, level.used - div(
                   greatest(0, clock.micros - ration.timeline_value(c.timeline, 0)) * level.rate + coalesce(level.carry, 0),
                   extract(epoch FROM l.length) * 1000000)))
               FROM (
                   TABLE levels
                   UNION ALL
                   SELECT ration.timeline_value(c.timeline, 1), c.used - coalesce(sum(used), 0), ration.timeline_value(c.timeline, 2)
                   FROM levels
               ) AS level)
           ELSE c.used END) AS used,
       trim_scale(unit.scale * CASE WHEN l."window" LIKE 'rolling%' THEN coalesce(live.reserved, 0) ELSE c.reserved END) AS reserved,
       trim_scale(unit.scale * CASE WHEN allowance.max IS NULL OR credit.allocated IS NULL AND credit.balance IS NULL THEN allowance.max
           ELSE greatest(allowance.max, c.used + c.reserved - coalesce(credit.allocated, 0) - coalesce(credit.overage, 0))
                + coalesce(credit.allocated, 0) + coalesce(credit.balance, 0) END) AS max,
       l.unit,
       c.account
FROM ration.limits AS l
CROSS JOIN LATERAL (
    -- The key has the period before the subject, so this skips from each period to the next.
    SELECT c.*
    FROM (
        WITH RECURSIVE periods (period) AS (
            SELECT min(c.period) FROM ration.counters AS c WHERE c.limit_id = l.id AND l."window" NOT LIKE 'billing%'
            UNION ALL
            SELECT (SELECT min(c.period) FROM ration.counters AS c WHERE c.limit_id = l.id AND c.period > p.period)
            FROM periods AS p WHERE p.period IS NOT NULL
        )
        SELECT period FROM periods
    ) AS p
    JOIN ration.counters AS c ON (c.limit_id, c.period) = (l.id, p.period)
    -- Each account can have periods of its own, so those are found by the account. Where that is
    -- the subject, saying so lets a condition on the subject use the index too.
    UNION ALL
    SELECT * FROM ration.counters AS c WHERE c.limit_id = l.id AND l."window" LIKE 'billing%' AND cardinality(l.per) = 1 AND c.account = c.subject
    UNION ALL
    -- The calls that lack the account's label share a counter of no account.
    SELECT * FROM ration.counters AS c WHERE c.limit_id = l.id AND l."window" LIKE 'billing%' AND c.subject = '' AND c.account IS NULL
    UNION ALL
    SELECT * FROM ration.counters AS c WHERE c.limit_id = l.id AND l."window" LIKE 'billing%' AND cardinality(l.per) > 1
) AS c
CROSS JOIN (SELECT now, extract(epoch FROM now) * 1000000 AS micros FROM (SELECT (SELECT now FROM ration.clock)) AS t) AS clock
CROSS JOIN LATERAL (SELECT CASE l.unit WHEN 'usd' THEN ration.dollars(1) ELSE 1 END AS scale) AS unit
CROSS JOIN LATERAL (
    SELECT nullif(nullif(coalesce((
        -- An override applies to the current window. It does not change a bucket's burst.
        SELECT least(o.max, (c.memo -> 'adapted' ->> 'value')::bigint) FROM ration.overrides AS o
        WHERE (o.limit_id, o.subject) = (c.limit_id, c.subject) AND coalesce(o.until > clock.now, true)
          AND CASE WHEN l."window" LIKE 'refill%' THEN c.max = ration.timeline_value(c.timeline, 1) OR o.max IN (0, 9223372036854775807)
                   WHEN l."window" LIKE 'first-use%' OR c.period <> 'epoch' THEN c.ends_at > clock.now
                   ELSE true END
    ), c.max), 9223372036854775807), -1) + c.granted AS max
    OFFSET 0
) AS allowance
CROSS JOIN LATERAL (
    SELECT ration.sum_allocations(c.allocations, c.used + c.reserved, true) AS allocated,
           ration.sum_allocations(c.allocations, c.used + c.reserved, false) AS overage,
           -- The balance belongs to the current window. It is null if ration.read_counters would return no credit.
           CASE WHEN coalesce(c.ends_at > clock.now, true) THEN (
               SELECT sum(CASE WHEN b.revoked_at IS NULL AND coalesce(b.until > clock.now, true) THEN b.amount - b.allocated ELSE 0 END)
               FROM ration.credit_balances AS b
               WHERE (b.limit_id, b.subject) = (c.limit_id, c.subject) AND b.ends_at >= c.period
           ) END AS balance
    OFFSET 0
) AS credit
CROSS JOIN LATERAL (
    SELECT sum(ration.timeline_value(c.timeline, n + 1)) AS used, sum(ration.timeline_value(c.timeline, n + 2)) AS reserved
    FROM generate_series(3, length(c.timeline) / 8 - 1, 3) AS n
    WHERE ration.timeline_value(c.timeline, n) > clock.micros
      -- A slot that was opened while the clock was ahead counts for one window after the clock is set back.
      AND (ration.timeline_value(c.timeline, n) <= clock.micros + extract(epoch FROM l.length) * 1020000
           OR coalesce((c.memo ->> 'clock_reset_at')::bigint + extract(epoch FROM l.length) * 1000000 > clock.micros, true))
) AS live;
COMMENT ON COLUMN ration.usage.max IS
    'The override in force, or else the maximum as of the last call or change to the account; with grants and credit. Null if it is unlimited or not known yet.';
COMMENT ON COLUMN ration.usage.account IS 'Null unless the limit counts per account.';
COMMENT ON COLUMN ration.counters.max IS 'As of the last call or change to the account, before grants; -1 if it depends on a plan that no call has named.';
