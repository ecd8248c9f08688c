-- The rows that people read. Their names and columns are stable.

CREATE FUNCTION ration.dollars(nanousd numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN trim_scale(nanousd * 0.000000001);

CREATE FUNCTION ration.timeline_value(timeline bytea, n integer) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN ('x' || encode(substr(timeline, n * 8 + 1, 8), 'hex'))::bit(64)::bigint;

-- A row with a timeline is stored as of its last call, and shown as of now.
CREATE VIEW ration.usage AS
SELECT l.name AS limit_name,
       c.subject,
       CASE WHEN l."window" LIKE 'first-use%' THEN c.ends_at - l.length
            WHEN l."window" LIKE 'rolling%' THEN clock.now - l.length
            ELSE nullif(c.period, 'epoch') END AS window_start,
       CASE WHEN l."window" LIKE 'rolling%' THEN clock.now
            WHEN l."window" NOT LIKE 'refill%' THEN c.ends_at END AS window_end,
       trim_scale(unit.scale * CASE
           WHEN l."window" LIKE 'rolling%' THEN coalesce(live.used, 0)
           WHEN l."window" LIKE 'refill%' THEN greatest(0, c.used - div(
               greatest(0, clock.micros - ration.timeline_value(c.timeline, 0)) * ration.timeline_value(c.timeline, 1)
                   + ration.timeline_value(c.timeline, 2),
               extract(epoch FROM l.length) * 1000000))
           ELSE c.used END) AS used,
       trim_scale(unit.scale * CASE WHEN l."window" LIKE 'rolling%' THEN coalesce(live.reserved, 0) ELSE c.reserved END) AS reserved,
       trim_scale(unit.scale * (nullif(c.max, 9223372036854775807) + c.granted)) AS max,
       l.unit
FROM ration.limits AS l
-- The key has the period before the subject, so hop from each period to the next.
CROSS JOIN LATERAL (
    WITH RECURSIVE periods (period) AS (
        SELECT min(c.period) FROM ration.counters AS c WHERE c.limit_id = l.id
        UNION ALL
        SELECT (SELECT min(c.period) FROM ration.counters AS c WHERE c.limit_id = l.id AND c.period > p.period)
        FROM periods AS p WHERE p.period IS NOT NULL
    )
    SELECT period FROM periods
) AS p
JOIN ration.counters AS c ON (c.limit_id, c.period) = (l.id, p.period)
CROSS JOIN (SELECT now, extract(epoch FROM now) * 1000000 AS micros FROM (SELECT (SELECT now FROM ration.clock)) AS t) AS clock
CROSS JOIN LATERAL (SELECT CASE l.unit WHEN 'usd' THEN ration.dollars(1) ELSE 1 END AS scale) AS unit
CROSS JOIN LATERAL (
    SELECT sum(ration.timeline_value(c.timeline, n + 1)) AS used, sum(ration.timeline_value(c.timeline, n + 2)) AS reserved
    FROM generate_series(3, length(c.timeline) / 8 - 1, 3) AS n
    WHERE ration.timeline_value(c.timeline, n) > clock.micros
) AS live;
COMMENT ON VIEW ration.usage IS 'One row per counter and window: for a daily per-user limit, one per user per day.';
COMMENT ON COLUMN ration.usage.subject IS 'The user or label value counted; a JSON array for several; empty for everyone.';
COMMENT ON COLUMN ration.usage.window_start IS 'Null for lifetime, in-flight and refill limits, as is window_end.';
COMMENT ON COLUMN ration.usage.used IS 'Charged so far, in the unit; dollars for usd. It can pass max.';
COMMENT ON COLUMN ration.usage.reserved IS 'Held by open reservations.';
COMMENT ON COLUMN ration.usage.max IS 'As of the last call, with grants. Null is unlimited.';

CREATE VIEW ration.ledger AS
SELECT first.id AS reservation_id,
       first.request_id,
       first.user_id,
       coalesce(first.labels, '{}')::jsonb AS labels,
       first.actor AS caller,
       CASE WHEN last.kind IN ('reserve', 'extend') THEN 'open'
            WHEN last.kind IN ('expire', 'release') THEN 'expired'
            WHEN last.kind = 'refund' THEN 'refunded'
            ELSE 'settled' END AS state,
       (SELECT coalesce(h.tokens, 0) FROM ration.history AS h
        WHERE h.id = first.id AND h.expires_at IS NOT NULL ORDER BY h.step DESC LIMIT 1) AS estimated_tokens,
       charge.tokens, charge.input_tokens, charge.output_tokens, charge.cache_read_tokens, charge.cache_write_tokens,
       charge.cost_usd,
       charge.estimated,
       coalesce(first.occurred_at, first.at) AS created_at,
       CASE WHEN last.expires_at IS NULL THEN last.at END AS closed_at,
       last.expires_at,
       first.parent_id,
       (last.kind IN ('settle', 'record', 'expire') AND first.parent_id IS NULL)::integer AS requests
FROM ration.history AS first
CROSS JOIN LATERAL (SELECT * FROM ration.history AS h WHERE h.id = first.id ORDER BY h.step DESC LIMIT 1) AS last
LEFT JOIN LATERAL (
    SELECT coalesce(last.tokens, 0) AS tokens,
           coalesce(last.input_tokens, 0) AS input_tokens,
           coalesce(last.output_tokens, 0) AS output_tokens,
           coalesce(last.cache_read_tokens, 0) AS cache_read_tokens,
           coalesce(last.cache_write_tokens, 0) AS cache_write_tokens,
           ration.dollars(coalesce(last.cost_nanousd, 0)) AS cost_usd,
           coalesce(last.estimated, false) AS estimated
    WHERE last.expires_at IS NULL
) AS charge ON true
WHERE first.step = 0 AND first.kind IN ('reserve', 'record');
COMMENT ON VIEW ration.ledger IS 'One row per reservation or record, as it stands.';
COMMENT ON COLUMN ration.ledger.caller IS 'The name of the key that made it.';
COMMENT ON COLUMN ration.ledger.state IS 'open, settled, refunded or expired. A record is settled.';
COMMENT ON COLUMN ration.ledger.estimated_tokens IS 'The latest estimate; null for a record.';
COMMENT ON COLUMN ration.ledger.tokens IS 'The total charged; null while open. Its parts are zero if the caller gave only a total.';
COMMENT ON COLUMN ration.ledger.cost_usd IS 'Dollars charged; zero if the model had no price.';
COMMENT ON COLUMN ration.ledger.estimated IS 'The charge is a guess: the estimate, or usage that the caller marked so.';
COMMENT ON COLUMN ration.ledger.created_at IS 'When it was reserved; for a record, when the usage occurred.';
COMMENT ON COLUMN ration.ledger.expires_at IS 'Null once closed.';
COMMENT ON COLUMN ration.ledger.requests IS '1 if it was charged and is not a step of another reservation, else 0.';

CREATE VIEW ration.events AS
SELECT at,
       CASE kind WHEN 'release' THEN 'expire' ELSE kind END AS kind,
       actor,
       CASE WHEN kind NOT IN ('grant', 'adjust') THEN id END AS reservation_id,
       jsonb_strip_nulls(CASE WHEN kind IN ('grant', 'adjust') THEN labels::jsonb || jsonb_build_object('id', request_id)
       ELSE jsonb_build_object(
           'step', step, 'user', user_id, 'request_id', request_id, 'labels', labels::jsonb, 'parent_id', parent_id,
           'occurred_at', occurred_at, 'expires_at', expires_at, 'released', nullif(kind = 'release', false),
           'tokens', tokens, 'input_tokens', input_tokens, 'output_tokens', output_tokens,
           'cache_read_tokens', cache_read_tokens, 'cache_write_tokens', cache_write_tokens,
           'cost_usd', ration.dollars(cost_nanousd), 'estimated', estimated
       ) END) AS detail
FROM ration.history
UNION ALL
SELECT at, kind, actor, NULL, detail FROM ration.actions;
COMMENT ON VIEW ration.events IS 'One row per change, never altered: each step of a reservation, and each operator action.';
COMMENT ON COLUMN ration.events.kind IS
    'reserve, extend, settle, refund, expire, record; or policy, override, grant, adjust, pause, resume, prune.';
COMMENT ON COLUMN ration.events.actor IS 'The name of the key that made the change; "ration" for an expiry.';
COMMENT ON COLUMN ration.events.detail IS 'What changed. Zeros are left out; "step" orders the events of one reservation.';

CREATE VIEW ration.daily_usage AS
SELECT (created_at AT TIME ZONE 'UTC')::date AS day,
       user_id,
       sum(requests) AS requests,
       sum(tokens) AS tokens,
       trim_scale(sum(cost_usd)) AS cost_usd
FROM ration.ledger
WHERE state IN ('settled', 'expired')
GROUP BY 1, 2;
COMMENT ON VIEW ration.daily_usage IS 'What each user was charged for the calls made on each UTC day, whatever the limits.';
