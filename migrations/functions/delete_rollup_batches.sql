-- Deletes rows of the rollup queue whose sums are all in the tables.
CREATE FUNCTION ration.delete_rollup_batches(token bigint, times timestamptz[], ids uuid[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
BEGIN
    PERFORM ration.renew_rollup_lease(token);
    DELETE FROM ration.rollup_queue WHERE (queued_at, id) IN (SELECT unnest(times), unnest(ids));
END $$;
