-- Records that a replica can commit, and the outage that has just ended, if any. It does
-- nothing if another replica has just done so, or if the clock is stopped.
CREATE FUNCTION ration.write_heartbeat() RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
AS $$
DECLARE
    outage record;
    now    timestamptz := clock_timestamp();
BEGIN
    PERFORM FROM ration.heartbeat
    WHERE written_at NOT BETWEEN now - interval '200 ms' AND now AND (SELECT clock_stopped_at IS NULL FROM ration.settings)
    FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        PERFORM ration.check_version(), ration.commit_durably();
        SELECT * INTO outage FROM ration.find_outage(now);
        UPDATE ration.heartbeat SET written_at = now, outage_start = outage.start, outage_end = outage."end";
    END IF;
END $$;
