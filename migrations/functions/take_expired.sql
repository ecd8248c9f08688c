-- Removes up to max_rows expired rows from the expiry queue, and returns their reservations
-- that are still open. It queues those again for a second later, in case the caller crashes.
CREATE FUNCTION ration.take_expired(max_rows integer, OUT row_count integer, OUT expired uuid[])
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
DECLARE
    cutoff timestamptz := (SELECT now FROM ration.clock);
    oldest_created_at timestamptz;
BEGIN
    PERFORM ration.check_version();
    WITH rows AS (
        DELETE FROM ration.expiry_queue
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM ration.expiry_queue WHERE at <= cutoff ORDER BY at LIMIT max_rows FOR UPDATE SKIP LOCKED
        ))
        RETURNING ids, created_at
    )
    SELECT (SELECT count(*) FROM rows), (SELECT min(created_at) FROM rows), ARRAY(
        SELECT r.id FROM (SELECT unnest(ids) AS id FROM rows) AS r
        WHERE (SELECT h.expires_at FROM ration.history AS h WHERE h.id = r.id ORDER BY h.step DESC LIMIT 1) <= cutoff
    )
    INTO row_count, oldest_created_at, expired;

    -- Each row gets at most 128 ids, which bounds the result of a later call.
    INSERT INTO ration.expiry_queue (at, ids, created_at)
    SELECT cutoff + interval '1 second', expired[first : first + 127], oldest_created_at
    FROM generate_series(1, cardinality(expired), 128) AS first;
END $$;
