-- Makes every earlier commit of this server durable when this transaction commits, and returns
-- the server's id. A commit that no standby has is visible if it used commit_locally, or if its
-- wait was cancelled or ended by a restart. The WAL is shipped in order, so any later write is
-- a barrier. take_expired deletes the row that this inserts.
CREATE FUNCTION ration.commit_barrier() RETURNS timestamptz LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
BEGIN
    PERFORM ration.check_version(), ration.commit_durably();
    INSERT INTO ration.expiry_queue (at, ids, created_at) VALUES ('epoch', '{}', 'infinity');
    RETURN (SELECT pg_postmaster_start_time() FROM ration.settings);
END $$;
