-- Changes to credits, in key order, as parallel arrays. See credit.Write in Go.
CREATE TYPE ration.credit_writes AS (
    limit_id        integer[],
    subject         text[],
    granted_at      timestamptz[],

    -- These three are set for a new credit.
    id              text[],
    amount          bigint[],
    until           timestamptz[],

    allocated_delta bigint[],
    is_revoked      boolean[],
    is_unpredictable boolean[]
);
