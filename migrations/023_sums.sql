-- The queue from which the rollup fills the tables of backfill/023_sums.tables.sql, and the views
-- of both. internal/store/rollup.go describes the rollup.

DROP TABLE ration.unfolded, ration.spend_by_hour, ration.spend_by_user, ration.spend_by_value;

CREATE TABLE ration.rollup_queue (
    queued_at    timestamptz NOT NULL DEFAULT now(),
    id           uuid        NOT NULL DEFAULT gen_random_uuid(),
    label_sets   text[]      NOT NULL,
    label_set    integer[]   NOT NULL,
    hour_number  integer[]   NOT NULL,
    user_id      text[]      NOT NULL,
    requests     bigint[]    NOT NULL,
    tokens       bigint[]    NOT NULL,
    cost_nanousd bigint[]    NOT NULL,
    -- A second set of parallel arrays has the changes by account. It is null for a policy without accounts.
    account              text[],
    account_period       timestamptz[],
    account_limit_ids    text[],
    account_day_number   integer[],
    account_user_id      text[],
    account_model        text[],
    account_price        bigint[],
    account_requests     bigint[],
    account_tokens       bigint[],
    account_cost_nanousd bigint[],
    PRIMARY KEY (queued_at, id)
) WITH (toast_tuple_target = 8160);
COMMENT ON TABLE ration.rollup_queue IS 'Internal: for each batch, its signed changes to the charges, as parallel arrays.';
COMMENT ON COLUMN ration.rollup_queue.queued_at IS 'Real time, whatever ration.clock says.';
COMMENT ON COLUMN ration.rollup_queue.label_set IS 'The position of each change''s labels in label_sets, from 1.';
COMMENT ON COLUMN ration.rollup_queue.hour_number IS 'When the call was created, in hours since 1970.';

CREATE TABLE ration.rollup_state (
    lease_token      bigint,
    lease_renewed_at timestamptz,
    round_start      timestamptz,
    round_end        timestamptz,
    batch_ids        uuid[],
    last_key         bytea,
    scan_start       timestamptz NOT NULL DEFAULT 'epoch',
    last_duration    interval    NOT NULL DEFAULT '0',
    only_row         boolean     PRIMARY KEY DEFAULT true CONSTRAINT rollup_state_has_one_row CHECK (only_row)
);
COMMENT ON TABLE ration.rollup_state IS 'Internal: the lease and the progress of the rollup.';
COMMENT ON COLUMN ration.rollup_state.batch_ids IS
    'The rows of the queue that the unfinished round sums, queued from round_start to round_end. Null between rounds.';
COMMENT ON COLUMN ration.rollup_state.last_key IS 'The sums of batch_ids up to this key are in the tables. Null if none is.';
COMMENT ON COLUMN ration.rollup_state.scan_start IS 'Rows that were queued before this time are deleted, unless their commit was delayed.';
INSERT INTO ration.rollup_state DEFAULT VALUES;

-- These arrays are soon deleted, so compressing them would only cost time. Citus does not support SET STORAGE.
DO $$ BEGIN
    ALTER TABLE ration.rollup_queue
        ALTER label_sets SET STORAGE EXTERNAL, ALTER label_set SET STORAGE EXTERNAL, ALTER hour_number SET STORAGE EXTERNAL,
        ALTER user_id SET STORAGE EXTERNAL, ALTER requests SET STORAGE EXTERNAL, ALTER tokens SET STORAGE EXTERNAL,
        ALTER cost_nanousd SET STORAGE EXTERNAL,
        ALTER account SET STORAGE EXTERNAL, ALTER account_period SET STORAGE EXTERNAL,
        ALTER account_limit_ids SET STORAGE EXTERNAL, ALTER account_day_number SET STORAGE EXTERNAL,
        ALTER account_user_id SET STORAGE EXTERNAL, ALTER account_model SET STORAGE EXTERNAL,
        ALTER account_price SET STORAGE EXTERNAL, ALTER account_requests SET STORAGE EXTERNAL,
        ALTER account_tokens SET STORAGE EXTERNAL, ALTER account_cost_nanousd SET STORAGE EXTERNAL;
    ALTER TABLE ration.rollup_state ALTER batch_ids SET STORAGE EXTERNAL;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END $$;

-- The slice fetches label_sets from TOAST once for the row, instead of once for each change.
CREATE VIEW ration.queued_charges AS
SELECT date '1970-01-01' + c.hour_number / 24 AS day, c.hour_number, c.user_id, q.label_sets[c.label_set] AS labels,
       c.requests, c.tokens, c.cost_nanousd, q.last_key
FROM (
    SELECT label_sets[:] AS label_sets, label_set, hour_number, user_id, requests, tokens, cost_nanousd,
           CASE WHEN id IN (SELECT unnest(batch_ids) FROM ration.rollup_state) THEN (SELECT last_key FROM ration.rollup_state) END AS last_key
    FROM ration.rollup_queue
    OFFSET 0
) AS q, LATERAL (
    SELECT unnest(q.label_set) AS label_set, unnest(q.hour_number) AS hour_number, unnest(q.user_id) AS user_id,
           unnest(q.requests) AS requests, unnest(q.tokens) AS tokens, unnest(q.cost_nanousd) AS cost_nanousd
) AS c;
COMMENT ON VIEW ration.queued_charges IS 'Internal: one row per change in the rollup queue. Its sums up to last_key are already in the tables.';

-- The key has the day before the user, so this skips from each day to the next. The bytes
-- that are compared with last_key are those of appendUserKey in internal/store.
CREATE VIEW ration.user_spend AS
SELECT days.day, s.hour, s.user_id, s.labels, s.requests, s.tokens, s.cost_nanousd
FROM (
    -- In a query across schemas, Citus can run a recursive CTE only inside a materialized one.
    WITH stored_days AS MATERIALIZED (
        WITH RECURSIVE days (day) AS (
            SELECT min(day) FROM ration.user_spend_by_hour
            UNION ALL
            SELECT (SELECT min(s.day) FROM ration.user_spend_by_hour AS s WHERE s.day > days.day) FROM days WHERE days.day IS NOT NULL
        )
        SELECT day FROM days
    )
    SELECT day FROM stored_days
) AS days
JOIN ration.user_spend_by_hour AS s ON s.day = days.day
UNION ALL
SELECT day, to_timestamp(hour_number * 3600::float8), user_id, labels, requests, tokens, cost_nanousd
FROM ration.queued_charges
WHERE last_key IS NULL
   OR last_key < int4send(hour_number / 24) || 'u'::bytea || convert_to(user_id, 'UTF8') || '\x00'::bytea
                 || int4send(hour_number) || convert_to(labels, 'UTF8');
COMMENT ON VIEW ration.user_spend IS 'Internal: the sums by user, and the queued changes that they lack.';

-- The bytes that are compared with last_key are those of appendLabelKey in internal/store.
CREATE VIEW ration.queued_label_spend AS
SELECT day, l.key COLLATE "C" AS label, l.value COLLATE "C" AS value, model COLLATE "C" AS model, requests, tokens, cost_nanousd
FROM (
    SELECT day, labels::json AS labels, coalesce(labels::json ->> 'model', '') AS model, last_key,
           sum(requests)::bigint AS requests, sum(tokens) AS tokens, sum(cost_nanousd) AS cost_nanousd
    FROM ration.queued_charges AS c
    GROUP BY day, c.labels, last_key
) AS c, json_each_text(labels) AS l
WHERE last_key IS NULL
   OR last_key < int4send(day - date '1970-01-01') || 'l'::bytea || convert_to(l.key, 'UTF8') || '\x00'::bytea
                 || convert_to(l.value, 'UTF8') || '\x00'::bytea || convert_to(model, 'UTF8');
COMMENT ON VIEW ration.queued_label_spend IS 'Internal: the queued changes that the sums by label lack.';

CREATE VIEW ration.history_start AS
SELECT coalesce((pruned_before AT TIME ZONE 'UTC')::date, '-infinity') AS day FROM ration.pruned;
COMMENT ON VIEW ration.history_start IS 'Internal: the UTC day of the latest cut. The views omit earlier sums, which the reports can still read.';

-- In these views, HAVING leaves out the sums that a late Refund has reduced to zero. They also
-- leave out the label with an empty name, which says what an unpriced charge lacked.

CREATE OR REPLACE VIEW ration.daily_usage AS
SELECT day, user_id, sum(requests)::bigint AS requests, sum(tokens) AS tokens, ration.dollars(sum(cost_nanousd)) AS cost_usd
FROM ration.user_spend
WHERE day >= (SELECT day FROM ration.history_start)
GROUP BY day, user_id
HAVING greatest(sum(requests), sum(tokens), sum(cost_nanousd)) > 0;

CREATE VIEW ration.hourly_usage AS
SELECT day, hour, user_id, labels::jsonb - '' AS labels,
       sum(requests)::bigint AS requests, sum(tokens) AS tokens, ration.dollars(sum(cost_nanousd)) AS cost_usd
FROM ration.user_spend
WHERE day >= (SELECT day FROM ration.history_start)
GROUP BY 1, 2, 3, 4
HAVING greatest(sum(requests), sum(tokens), sum(cost_nanousd)) > 0;
COMMENT ON VIEW ration.hourly_usage IS 'What each user was charged for the calls made in each hour, by set of labels.';
COMMENT ON COLUMN ration.hourly_usage.day IS 'The UTC day of hour. A condition on it limits the rows that are read.';
COMMENT ON COLUMN ration.hourly_usage.labels IS 'The calls'' labels. Without a caller label, that is the name of the key.';

CREATE VIEW ration.daily_label_usage AS
SELECT day, label, value, sum(requests)::bigint AS requests, sum(tokens) AS tokens, ration.dollars(sum(cost_nanousd)) AS cost_usd
FROM (
    SELECT day, label, value, requests, tokens, cost_nanousd FROM ration.label_spend_by_day
    UNION ALL
    SELECT day, label, value, requests, tokens, cost_nanousd FROM ration.queued_label_spend
) AS s
WHERE label <> '' AND day >= (SELECT day FROM ration.history_start)
GROUP BY 1, 2, 3
HAVING greatest(sum(requests), sum(tokens), sum(cost_nanousd)) > 0;
COMMENT ON VIEW ration.daily_label_usage IS
    'The charges of each UTC day, by the value of each label. A call counts once for each of its labels, so select one label.';

CREATE VIEW ration.monthly_label_usage AS
SELECT month, label, value, nullif(model, '') AS model,
       sum(requests)::bigint AS requests, sum(tokens) AS tokens, ration.dollars(sum(cost_nanousd)) AS cost_usd
FROM (
    SELECT month, label, value, model, requests, tokens, cost_nanousd FROM ration.label_spend_by_month
    UNION ALL
    SELECT date_trunc('month', day::timestamp)::date, label, value, model, requests, tokens, cost_nanousd FROM ration.queued_label_spend
) AS s
WHERE label <> '' AND month >= (SELECT date_trunc('month', day::timestamp)::date FROM ration.history_start)
GROUP BY month, label, value, s.model
HAVING greatest(sum(requests), sum(tokens), sum(cost_nanousd)) > 0;
COMMENT ON VIEW ration.monthly_label_usage IS
    'The charges of each UTC month, by the value of each label and by model. A call counts once for each of its labels, so select one label.';
COMMENT ON COLUMN ration.monthly_label_usage.month IS 'The first day of the month.';
COMMENT ON COLUMN ration.monthly_label_usage.model IS 'Null for calls without a model; (unknown) for calls that were pruned in stored format 1.';
