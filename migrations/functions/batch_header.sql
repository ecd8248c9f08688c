-- The time of one decision, and the preconditions that concern the whole of it.
CREATE TYPE ration.batch_header AS (
    decided_at      timestamptz,
    store_at        timestamptz, -- the time of the events; null for the clock's
    -- These two are null if the replica read the clock and the rules. Otherwise decided_at is
    -- an estimate: the clock must be from decided_at to before deadline, and the rules must
    -- still have rules_revision.
    deadline        timestamptz,
    rules_revision  bigint,
    -- Reservations that the decision assumed not to exist, and does not create.
    assumed_new_ids uuid[],
    -- The accounts whose settings the decision used, which must not have changed since accounts_revision.
    account_ids       text[],
    accounts_revision bigint
);
