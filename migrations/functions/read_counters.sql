-- Returns three kinds of row. The first has the clock and the revisions, with that of the accounts
-- in used. Then comes the counter at each position n of the arguments, if it or its override exists.
-- Last are the credits of those counters, with their amount in max, what they have allocated in used,
-- and their expiry in until. They include each credit that had not ended when the window began.
CREATE FUNCTION ration.read_counters(
    limit_ids integer[], periods timestamptz[], subjects text[], accepts_credit boolean[]
) RETURNS TABLE (
    now timestamptz, overrides_revision bigint,
    n integer, credit_granted_at timestamptz, revision bigint, used bigint, max bigint, until timestamptz,
    credit_id text, is_revoked boolean,
    reserved bigint, granted bigint, timeline bytea, memo json, allocations bigint[], override_max bigint
) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
BEGIN
    SELECT clock.now, clock.overrides_revision, clock.revision, clock.accounts_revision
    INTO now, overrides_revision, revision, used FROM ration.clock;
    RETURN NEXT;

    RETURN QUERY
    SELECT NULL::timestamptz, NULL::bigint, k.n, NULL::timestamptz, c.revision, c.used, c.max, o.until, NULL::text, NULL::boolean,
           c.reserved, nullif(c.granted, 0), c.timeline, c.memo, c.allocations, o.max
    FROM (
        SELECT generate_series(1, cardinality(limit_ids)) AS n,
               unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject
    ) AS k
    LEFT JOIN LATERAL (
        SELECT * FROM ration.counters AS stored
        WHERE ration.has_counter_key(stored.limit_id, stored.period, stored.subject, k.limit_id, k.period, k.subject)
        ORDER BY ration.locator(stored.limit_id, stored.period, stored.subject) DESC LIMIT 1
    ) AS c ON true
    LEFT JOIN LATERAL (
        SELECT * FROM ration.overrides AS o
        WHERE (o.limit_id, o.subject) = (k.limit_id, k.subject) AND overrides_revision > 0 OFFSET 0
    ) AS o ON true
    WHERE c.revision IS NOT NULL OR o.max IS NOT NULL;

    IF overrides_revision > 0 AND accepts_credit IS NOT NULL THEN
        RETURN QUERY
        SELECT NULL::timestamptz, NULL::bigint, k.n, c.granted_at, NULL::bigint, c.allocated, c.amount, c.until, c.id, c.revoked_at IS NOT NULL,
               NULL::bigint, NULL::bigint, NULL::bytea, NULL::json, NULL::bigint[], NULL::bigint
        FROM (
            SELECT generate_series(1, cardinality(limit_ids)) AS n, unnest(accepts_credit) AS accepts_credit,
                   unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject
        ) AS k,
        LATERAL (
            SELECT * FROM ration.credit_balances AS c WHERE (c.limit_id, c.subject) = (k.limit_id, k.subject) AND c.ends_at >= k.period OFFSET 0
        ) AS c
        WHERE k.accepts_credit;
    END IF;
END $$;
