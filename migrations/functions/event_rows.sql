-- New rows of the history, in key order, as parallel arrays that are named after its columns.
CREATE TYPE ration.event_rows AS (
    id                 uuid[],
    step               integer[],
    kind               text[],
    actor              text[],
    user_id            text[],
    request_id         text[],
    labels             text[],
    parent_id          uuid[],
    occurred_at        timestamptz[],
    expires_at         timestamptz[],
    tokens             bigint[],
    input_tokens       bigint[],
    output_tokens      bigint[],
    cache_read_tokens  bigint[],
    cache_write_tokens bigint[],
    cost_nanousd       bigint[],
    cost_given         boolean[],
    estimated          boolean[],
    unpriced           boolean[],
    terms              bytea[],
    forgiven           bytea[]
);
