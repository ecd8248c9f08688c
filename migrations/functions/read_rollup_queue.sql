-- Returns the next max_rows rows of the rollup queue after the key (after_time, after_id).
CREATE FUNCTION ration.read_rollup_queue(after_time timestamptz, after_id uuid, max_rows integer)
RETURNS SETOF ration.rollup_queue LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
BEGIN
    RETURN QUERY SELECT * FROM ration.rollup_queue WHERE (queued_at, id) > (after_time, after_id) ORDER BY queued_at, id LIMIT max_rows;
END $$;
