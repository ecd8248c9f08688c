-- What calls write: the counters, and the history that explains them.

-- No index covers a column that changes, and pages are left mostly empty, so an
-- update stays on its page and vacuum has nothing to chase.
CREATE TABLE ration.counters (
    period   timestamptz      NOT NULL,
    used     bigint           NOT NULL DEFAULT 0,
    reserved bigint           NOT NULL DEFAULT 0,
    max      bigint           NOT NULL DEFAULT 0,
    granted  bigint           NOT NULL DEFAULT 0,
    revision bigint           NOT NULL DEFAULT 0,
    limit_id integer          NOT NULL,
    subject  text COLLATE "C" NOT NULL,
    ends_at  timestamptz,
    timeline bytea,
    memo     json,
    PRIMARY KEY (limit_id, period, subject),
    CONSTRAINT counter_is_not_negative CHECK (used >= 0 AND reserved >= 0)
) WITH (fillfactor = 40, toast_tuple_target = 8160);
COMMENT ON TABLE ration.counters IS 'Internal: one row per limit, subject and calendar period. Read them in ration.usage.';
COMMENT ON COLUMN ration.counters.period IS 'The start of a calendar window; 1970 for the other windows.';
COMMENT ON COLUMN ration.counters.revision IS 'Rises with every write, and never repeats for a row that is swept and made again.';
COMMENT ON COLUMN ration.counters.timeline IS
    'Big-endian bigints: time (Unix microseconds), rate and carry; then end, used and reserved for each slot.';

-- Batches find a row by one number, in half the time that the key's three columns take.
-- Its high bits keep a period's rows together, and within those a subject's, which one
-- call needs all at once. The seed is this schema's own, so that nobody can pick names
-- that collide.
DO $$ BEGIN
    EXECUTE format($create$
        CREATE FUNCTION ration.locator(limit_id integer, period timestamptz, subject text) RETURNS bigint
        LANGUAGE sql IMMUTABLE PARALLEL SAFE
        RETURN (interval_hash_extended(period - 'epoch', 0) << 44) | ((hashtextextended(subject, %s) # limit_id) & ((1::bigint << 44) - 1))
    $create$, uuid_hash_extended(gen_random_uuid(), 0));
END $$;
CREATE INDEX counters_locator ON ration.counters (ration.locator(limit_id, period, subject));

-- Rows are only ever added. Two replicas that both close a reservation write the
-- same key, and one of them fails. Columns are ordered to leave no padding.
CREATE TABLE ration.history (
    id                 uuid        NOT NULL,
    at                 timestamptz NOT NULL,
    expires_at         timestamptz,
    occurred_at        timestamptz,
    tokens             bigint,
    input_tokens       bigint,
    output_tokens      bigint,
    cache_read_tokens  bigint,
    cache_write_tokens bigint,
    cost_nanousd       bigint,
    step               integer     NOT NULL,
    cost_given         boolean,
    estimated          boolean,
    parent_id          uuid,
    kind               text        NOT NULL,
    actor              text        NOT NULL,
    user_id            text,
    request_id         text,
    labels             text,
    terms              bytea,
    forgiven           bytea,
    PRIMARY KEY (id, step)
);
COMMENT ON TABLE ration.history IS
    'Internal: each step of each reservation, and each grant and adjustment. Read them in ration.ledger and ration.events.';
COMMENT ON COLUMN ration.history.expires_at IS 'Set on exactly the steps that leave a reservation open.';
COMMENT ON COLUMN ration.history.labels IS 'A JSON object, kept as text because parsing it would slow every Reserve.';
COMMENT ON COLUMN ration.history.terms IS 'The prices and holds, packed.';

-- An index of open reservations would cost a write for each. This costs one a batch.
CREATE TABLE ration.due (
    at  timestamptz NOT NULL,
    ids uuid[]      NOT NULL
) WITH (toast_tuple_target = 8160);
CREATE INDEX due_at ON ration.due (at);
COMMENT ON TABLE ration.due IS 'Internal: reservations to look at when their time is up. Most are closed by then.';

CREATE TABLE ration.alerts (
    at           timestamptz      NOT NULL,
    limit_id     integer          NOT NULL,
    subject      text COLLATE "C" NOT NULL,
    window_start timestamptz      NOT NULL,
    threshold    integer          NOT NULL,
    used         bigint           NOT NULL,
    max          bigint           NOT NULL,
    shadow       boolean          NOT NULL DEFAULT false,
    id           uuid             NOT NULL DEFAULT gen_random_uuid() UNIQUE,
    logged       boolean          NOT NULL DEFAULT false,
    post_at      timestamptz      DEFAULT now(),
    attempts     integer          NOT NULL DEFAULT 0,
    failure      text,
    delivered_at timestamptz,
    PRIMARY KEY (limit_id, subject, window_start, threshold)
);
CREATE INDEX alerts_to_log ON ration.alerts (at) WHERE NOT logged;
CREATE INDEX alerts_to_post ON ration.alerts (post_at) WHERE post_at IS NOT NULL;
COMMENT ON TABLE ration.alerts IS 'Internal: the thresholds that have fired, written with the change that crossed them.';
COMMENT ON COLUMN ration.alerts.post_at IS
    'When it is next posted, by the real clock. Null once it is delivered, or has lapsed because no replica has a webhook.';
COMMENT ON COLUMN ration.alerts.failure IS 'Why the last attempt to post it failed.';
