-- Returns the fields of store.RollupBacklog. The search for the oldest row starts at scan_start,
-- unless is_full_scan. A plan that was made while the queue was empty must still use its index.
CREATE FUNCTION ration.read_rollup_backlog(
    is_full_scan boolean, OUT read_at timestamptz, OUT oldest_at timestamptz, OUT charges_per_second bigint, OUT last_round_duration interval
) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
DECLARE
    start_at timestamptz;
BEGIN
    read_at := now();
    SELECT CASE WHEN is_full_scan THEN '-infinity' ELSE scan_start END, last_duration INTO STRICT start_at, last_round_duration FROM ration.rollup_state;
    SELECT queued_at INTO oldest_at FROM ration.rollup_queue WHERE queued_at >= start_at ORDER BY queued_at LIMIT 1;
    SELECT 5 * coalesce(sum(cardinality(hour_number)), 0) INTO charges_per_second
    FROM (SELECT hour_number FROM ration.rollup_queue WHERE queued_at > read_at - interval '200 ms' ORDER BY queued_at DESC LIMIT 500) AS recent;
END $$;
