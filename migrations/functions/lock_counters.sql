-- Locks counters in the order given, and creates those that are missing. It does not wait
-- for the first skippable_count of them, and returns the positions of those that it skipped.
CREATE FUNCTION ration.lock_counters(
    limit_ids integer[], periods timestamptz[], subjects text[], skippable_count integer
) RETURNS SETOF integer LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
BEGIN
    -- A replica that stalls while it holds these locks would block all the others.
    -- On Citus, selecting from a table applies the settings on the worker that has the rows.
    PERFORM set_config('idle_in_transaction_session_timeout', '2s', true), set_config('lock_timeout', '50ms', true),
            ration.commit_durably()
    FROM ration.settings;

    PERFORM ration.create_counters(limit_ids, periods, subjects, NULL, NULL, array_fill(true, ARRAY[coalesce(cardinality(limit_ids), 0)]));

    -- has_counter_key explains the order.
    RETURN QUERY
    SELECT k.n
    FROM (
        SELECT generate_series(1, cardinality(limit_ids)) AS n,
               unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject
    ) AS k
    WHERE NOT CASE WHEN k.n <= skippable_count THEN EXISTS (
        SELECT FROM ration.counters AS c
        WHERE ration.has_counter_key(c.limit_id, c.period, c.subject, k.limit_id, k.period, k.subject)
        ORDER BY ration.locator(c.limit_id, c.period, c.subject) DESC FOR NO KEY UPDATE SKIP LOCKED
    ) ELSE EXISTS (
        SELECT FROM ration.counters AS c
        WHERE ration.has_counter_key(c.limit_id, c.period, c.subject, k.limit_id, k.period, k.subject)
        ORDER BY ration.locator(c.limit_id, c.period, c.subject) DESC FOR NO KEY UPDATE
    ) END;
END $$;
