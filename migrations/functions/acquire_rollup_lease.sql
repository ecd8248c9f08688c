-- Takes the rollup's lease with token, and returns the state. It returns no row if another
-- replica has renewed the lease within 5 seconds, in either direction in case the clock was set back.
CREATE FUNCTION ration.acquire_rollup_lease(token bigint)
RETURNS TABLE (round_start timestamptz, round_end timestamptz, batch_ids uuid[], last_key bytea) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
AS $$
BEGIN
    UPDATE ration.rollup_state SET lease_token = token - 1
    WHERE lease_token IS NULL OR lease_renewed_at NOT BETWEEN now() - interval '5 seconds' AND now() + interval '5 seconds';
    IF FOUND THEN
        PERFORM ration.renew_rollup_lease(token - 1);
        RETURN QUERY SELECT s.round_start, s.round_end, s.batch_ids, s.last_key FROM ration.rollup_state AS s;
    END IF;
END $$;
