-- Signed changes to the charges, with the names and the order of the columns of ration.rollup_queue.
CREATE TYPE ration.charge_deltas AS (
    label_sets   text[],
    label_set    integer[],
    hour_number  integer[],
    user_id      text[],
    requests     bigint[],
    tokens       bigint[],
    cost_nanousd bigint[],

    account              text[],
    account_period       timestamptz[],
    account_limit_ids    text[],
    account_day_number   integer[],
    account_user_id      text[],
    account_model        text[],
    account_price        bigint[],
    account_requests     bigint[],
    account_tokens       bigint[],
    account_cost_nanousd bigint[]
);
