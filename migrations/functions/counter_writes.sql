-- Changes to counters, in lock order, as parallel arrays. See counter.Write in Go.
CREATE TYPE ration.counter_writes AS (
    -- The key.
    limit_id          integer[],
    period            timestamptz[],
    subject           text[],

    -- The change. A null granted, ends_at or timeline keeps the stored value.
    is_unchanged      boolean[], -- the row is not written, and only its revision and override are checked
    may_create        boolean[], -- the row may be missing, and is then created first
    used_delta        bigint[],
    reserved_delta    bigint[],
    max               bigint[],
    granted           bigint[],
    ends_at           timestamptz[],
    timeline          bytea[],
    memo              json[],    -- stored only if revision is set
    allocations       text[],    -- array literals; without revision, the stored ones must be the same
    account           text[],

    -- The preconditions.
    floor             bigint[],  -- the lowest stored used + reserved at which the decision is right
    ceiling           bigint[],  -- the highest
    revision          bigint[],  -- if set, the decision used exact values, so the row must be as it was read
    is_read_skipped   boolean[], -- the decision assumed that the row has this max and granted, and this memo unless it is null
    -- If the row was not read: the override that was assumed (nulls for none), and the
    -- overrides_revision at which that was last known to be true, with the wallet.
    override_max      bigint[],
    override_until    timestamptz[],
    override_revision bigint[],
    wallet_checksum   bigint[]   -- of the credits that were assumed; null for none
);
