-- The sums of each account's charges, by billing window. internal/store/rollup_accounts.go fills them.
-- A row is for each limit in limit_ids. The id 0 selects every charge of the account exactly once.

CREATE TABLE ration.account_spend_by_day (
    period       timestamptz      NOT NULL,
    requests     bigint           NOT NULL,
    day          date             NOT NULL,
    account      text COLLATE "C" NOT NULL,
    model        text COLLATE "C" NOT NULL,
    limit_ids    integer[]        NOT NULL,
    tokens       numeric          NOT NULL,
    cost_nanousd numeric          NOT NULL,
    price        numeric          NOT NULL,
    PRIMARY KEY (account, period, day, model, limit_ids)
) WITH (fillfactor = 70);
COMMENT ON TABLE ration.account_spend_by_day IS
    'Internal: the charges of each account, billing window, UTC day and model. It is never pruned. Read it in ration.invoices.';
COMMENT ON COLUMN ration.account_spend_by_day.period IS 'The start of the window; of the UTC month for a call that had no billing limit.';
COMMENT ON COLUMN ration.account_spend_by_day.price IS 'What each limit counted, in its unit.';

CREATE TABLE ration.account_spend_by_user (
    period       timestamptz      NOT NULL,
    requests     bigint           NOT NULL,
    last_day     date             NOT NULL,
    account      text COLLATE "C" NOT NULL,
    user_id      text COLLATE "C" NOT NULL,
    model        text COLLATE "C" NOT NULL,
    limit_ids    integer[]        NOT NULL,
    tokens       numeric          NOT NULL,
    cost_nanousd numeric          NOT NULL,
    price        numeric          NOT NULL,
    PRIMARY KEY (account, period, user_id, model, limit_ids)
) WITH (fillfactor = 70);
COMMENT ON TABLE ration.account_spend_by_user IS
    'Internal: the charges of each account, billing window, user and model. It is empty if the accounts are users.';

CREATE TABLE ration.pruned_allocations (
    period   timestamptz      NOT NULL,
    ends_at  timestamptz      NOT NULL,
    limit_id integer          NOT NULL,
    account  text COLLATE "C" NOT NULL,
    credit   numeric          NOT NULL,
    overage  numeric          NOT NULL,
    PRIMARY KEY (account, limit_id, period)
);
COMMENT ON TABLE ration.pruned_allocations IS 'Internal: what an invoice needs of the counters of billing windows that were pruned.';

-- The bytes that are compared with last_key are those of sumAccountDeltas in internal/store.
CREATE VIEW ration.queued_account_spend AS
SELECT c.account COLLATE "C" AS account, c.period, c.limit_ids::integer[] AS limit_ids, c.requests, c.tokens, c.cost_nanousd, c.price
FROM (
    SELECT *, CASE WHEN id IN (SELECT unnest(batch_ids) FROM ration.rollup_state) THEN (SELECT last_key FROM ration.rollup_state) END AS last_key
    FROM ration.rollup_queue
    WHERE account IS NOT NULL
    OFFSET 0
) AS q, LATERAL (
    SELECT unnest(q.account) AS account, unnest(q.account_period) AS period, unnest(q.account_limit_ids) AS limit_ids,
           unnest(q.account_day_number) AS day_number, unnest(q.account_model) AS model, unnest(q.account_price) AS price,
           unnest(q.account_requests) AS requests, unnest(q.account_tokens) AS tokens, unnest(q.account_cost_nanousd) AS cost_nanousd
) AS c
WHERE q.last_key IS NULL
   OR q.last_key < int4send(c.day_number) || 'a'::bytea || convert_to(c.account, 'UTF8') || '\x00'::bytea || timestamptz_send(c.period)
                   || '\x00'::bytea || convert_to(c.model, 'UTF8') || '\x00'::bytea || convert_to(c.limit_ids, 'UTF8');
COMMENT ON VIEW ration.queued_account_spend IS 'Internal: the queued changes that ration.account_spend_by_day lacks.';
