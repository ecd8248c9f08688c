-- Releases the lease. duration_micros is how long the round took, or null if it is unfinished.
CREATE FUNCTION ration.release_rollup_lease(token bigint, duration_micros bigint) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
AS $$
DECLARE
    -- These are variables because Citus allows no stable function of a column in an UPDATE.
    duration        interval := duration_micros * interval '1 microsecond';
    next_scan_start timestamptz;
BEGIN
    PERFORM ration.renew_rollup_lease(token);
    UPDATE ration.rollup_state SET lease_token = NULL;
    IF duration IS NOT NULL THEN
        -- Batches commit out of the order of queued_at, usually by a few milliseconds.
        SELECT coalesce(round_end - interval '1 second', scan_start) INTO next_scan_start FROM ration.rollup_state;
        UPDATE ration.rollup_state
        SET scan_start = next_scan_start, last_duration = duration, round_start = NULL, round_end = NULL, batch_ids = NULL, last_key = NULL;
    END IF;
END $$;
