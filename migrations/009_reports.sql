-- What top, explain and the dashboard read. The history has no index but its key,
-- so charges are summed in the background into tables shaped like the questions.
-- The sums are numeric, so that no amount can overflow and stop that work.

CREATE TABLE ration.unfolded (
    at    timestamptz NOT NULL DEFAULT now(),
    ids   uuid[]      NOT NULL,
    steps integer[]   NOT NULL
) WITH (toast_tuple_target = 8160);
CREATE INDEX unfolded_at ON ration.unfolded (at);
COMMENT ON TABLE ration.unfolded IS 'Internal: for each batch, the steps that changed a charge and are not in the sums yet.';
COMMENT ON COLUMN ration.unfolded.at IS 'Real time, whatever ration.clock says.';

CREATE TABLE ration.spend_by_hour (
    hour         timestamptz PRIMARY KEY,
    requests     bigint      NOT NULL,
    tokens       numeric     NOT NULL,
    cost_nanousd numeric     NOT NULL
) WITH (fillfactor = 50);
COMMENT ON TABLE ration.spend_by_hour IS 'Internal: what everyone was charged for the calls of each hour.';

-- Partitioned so that a month's rows lie together, and ranking them is one short scan.
CREATE TABLE ration.spend_by_value (
    start        timestamptz      NOT NULL,
    requests     bigint           NOT NULL,
    period       text COLLATE "C" NOT NULL,
    label        text COLLATE "C" NOT NULL,
    value        text COLLATE "C" NOT NULL,
    tokens       numeric          NOT NULL,
    cost_nanousd numeric          NOT NULL,
    PRIMARY KEY (start, label, value, period)
) PARTITION BY LIST (period);
CREATE TABLE ration.spend_by_value_day PARTITION OF ration.spend_by_value FOR VALUES IN ('day') WITH (fillfactor = 90);
CREATE TABLE ration.spend_by_value_month PARTITION OF ration.spend_by_value FOR VALUES IN ('month') WITH (fillfactor = 90);
COMMENT ON TABLE ration.spend_by_value IS 'Internal: the charges of each UTC day and month, by user and by each value of each label.';
COMMENT ON COLUMN ration.spend_by_value.label IS 'The name of a label, or "user".';

-- The hour leads the key so that writes stay in a small part of the index.
CREATE TABLE ration.spend_by_user (
    hour         timestamptz      NOT NULL,
    requests     bigint           NOT NULL,
    labels_hash  bigint           NOT NULL,
    user_id      text COLLATE "C" NOT NULL,
    labels       text             NOT NULL,
    tokens       numeric          NOT NULL,
    cost_nanousd numeric          NOT NULL,
    PRIMARY KEY (hour, user_id, labels_hash)
) WITH (fillfactor = 90);
COMMENT ON TABLE ration.spend_by_user IS 'Internal: what each user was charged in each hour, by set of labels.';
COMMENT ON COLUMN ration.spend_by_user.labels_hash IS 'Stands in for the labels, which can be too long for an index.';

-- Moves about that many of the oldest steps into the sums, and returns whether it
-- left any. A step is in the outbox or in the sums, never both.
CREATE FUNCTION ration.fold(max_steps integer) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s' SET work_mem = '32MB'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
DECLARE
    entry record;
    taken tid[]   := '{}';
    more  boolean := false;
BEGIN
    -- One at a time, since every fold writes the rows of the present hour.
    PERFORM pg_advisory_xact_lock('ration.unfolded'::regclass::oid::bigint);
    FOR entry IN SELECT ctid AS place, cardinality(steps) AS size FROM ration.unfolded ORDER BY at LOOP
        more := max_steps <= 0;
        EXIT WHEN more;
        taken := taken || entry.place;
        max_steps := max_steps - entry.size;
    END LOOP;

    WITH entries AS (
        DELETE FROM ration.unfolded WHERE ctid = ANY (taken) RETURNING ids, steps
    ), changes AS (
        -- A step replaces the charge of the one before it, which has one only if it
        -- was an expiry, and an expiry is never first. Pruned history joins nothing.
        SELECT date_bin('1 hour', coalesce(first.occurred_at, first.at), 'epoch') AS hour,
               first.user_id COLLATE "C" AS user_id,
               coalesce(first.labels, '{}') COLLATE "C" AS labels,
               sum(charge.sign * (first.parent_id IS NULL)::integer) AS requests,
               sum(charge.sign * coalesce(charge.tokens, 0)) AS tokens,
               sum(charge.sign * coalesce(charge.cost_nanousd, 0)) AS cost_nanousd
        FROM (SELECT unnest(ids) AS id, unnest(steps) AS step FROM entries) AS e,
        LATERAL (SELECT * FROM ration.history AS h WHERE h.id = e.id AND h.step = 0 OFFSET 0) AS first,
        LATERAL (
            SELECT CASE h.step WHEN e.step THEN 1 ELSE -1 END AS sign, h.tokens, h.cost_nanousd
            FROM ration.history AS h
            WHERE h.id = e.id AND h.step BETWEEN least(e.step, greatest(e.step - 1, 1)) AND e.step
              AND h.kind IN ('settle', 'record', 'expire')
            OFFSET 0
        ) AS charge
        GROUP BY 1, 2, 3
    ), by_labels AS (
        SELECT hour, labels, sum(requests) AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
        FROM changes GROUP BY 1, 2
    ), by_hour AS (
        INSERT INTO ration.spend_by_hour AS s (hour, requests, tokens, cost_nanousd)
        SELECT hour, sum(requests), sum(tokens), sum(cost_nanousd) FROM by_labels GROUP BY 1
        ON CONFLICT (hour) DO UPDATE
        SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens,
            cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
    ), by_user AS (
        INSERT INTO ration.spend_by_user AS s (hour, user_id, labels_hash, labels, requests, tokens, cost_nanousd)
        SELECT hour, user_id, hashtextextended(labels, 0), min(labels), sum(requests), sum(tokens), sum(cost_nanousd)
        FROM changes GROUP BY 1, 2, 3
        ON CONFLICT (hour, user_id, labels_hash) DO UPDATE
        SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens,
            cost_nanousd = s.cost_nanousd + excluded.cost_nanousd
    )
    INSERT INTO ration.spend_by_value AS s (period, start, label, value, requests, tokens, cost_nanousd)
    SELECT period, date_trunc(period, hour AT TIME ZONE 'UTC') AT TIME ZONE 'UTC', label, value,
           sum(requests), sum(tokens), sum(cost_nanousd)
    FROM (
        SELECT hour, 'user' AS label, user_id AS value, requests, tokens, cost_nanousd FROM changes
        UNION ALL
        SELECT hour, l.key, l.value, requests, tokens, cost_nanousd FROM by_labels, json_each_text(labels::json) AS l
        WHERE l.key <> 'user' -- as in a policy, that name means the user
    ) AS v, (VALUES ('day'), ('month')) AS p (period)
    GROUP BY 1, 2, 3, 4
    ON CONFLICT (start, label, value, period) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens,
        cost_nanousd = s.cost_nanousd + excluded.cost_nanousd;
    RETURN more;
END $$;

CREATE FUNCTION ration.saturate(total numeric) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN least(coalesce(total, 0), 9223372036854775807);

CREATE TABLE ration.refusals (
    minute     timestamptz      NOT NULL,
    last_at    timestamptz      NOT NULL,
    count      bigint           NOT NULL,
    cost       bigint           NOT NULL,
    used       bigint           NOT NULL,
    reserved   bigint           NOT NULL,
    max        bigint           NOT NULL,
    shadow     boolean          NOT NULL,
    user_id    text COLLATE "C" NOT NULL,
    limit_name text             NOT NULL,
    reason     text             NOT NULL,
    PRIMARY KEY (user_id, minute, limit_name, reason, shadow)
) WITH (fillfactor = 90);
CREATE INDEX refusals_minute ON ration.refusals (minute);
COMMENT ON TABLE ration.refusals IS 'Internal: refusals, counted by the minute. Read them in ration.denials.';

CREATE TABLE ration.refusals_by_hour (
    hour       timestamptz NOT NULL,
    count      bigint      NOT NULL,
    shadow     boolean     NOT NULL,
    limit_name text        NOT NULL,
    reason     text        NOT NULL,
    PRIMARY KEY (hour, limit_name, reason, shadow)
) WITH (fillfactor = 50);
COMMENT ON TABLE ration.refusals_by_hour IS 'Internal: the same, for all users together.';

CREATE VIEW ration.denials AS
SELECT r.minute,
       nullif(r.user_id, '') AS user_id,
       l.name AS limit_name,
       r.reason,
       r.shadow,
       r.count,
       trim_scale(unit.scale * r.cost) AS cost,
       trim_scale(unit.scale * r.used) AS used,
       trim_scale(unit.scale * r.reserved) AS reserved,
       trim_scale(unit.scale * r.max) AS max,
       l.unit
FROM ration.refusals AS r
LEFT JOIN ration.limits AS l ON l.name = r.limit_name
CROSS JOIN LATERAL (SELECT CASE WHEN l.unit = 'usd' THEN ration.dollars(1) WHEN l.unit IS NOT NULL THEN 1 END AS scale) AS unit;
COMMENT ON VIEW ration.denials IS 'One row per minute, user, limit and reason. Best effort, and kept for 30 days.';
COMMENT ON COLUMN ration.denials.user_id IS 'Null on the row that counts the users of a flood too large to list.';
COMMENT ON COLUMN ration.denials.limit_name IS 'Null for a pause, as are the figures.';
COMMENT ON COLUMN ration.denials.reason IS 'exhausted, held, rate_limited, busy, never_fits or paused.';
COMMENT ON COLUMN ration.denials.shadow IS 'The limit only counts: it would have refused, and did not.';
COMMENT ON COLUMN ration.denials.count IS 'A call that two limits refuse counts under both.';
COMMENT ON COLUMN ration.denials.cost IS 'What the last of these calls asked for, in the unit; used, reserved and max are what it met.';

CREATE INDEX alerts_at ON ration.alerts (at);
