-- Records which rows of the rollup queue the round sums.
CREATE FUNCTION ration.begin_rollup_round(token bigint, first_time timestamptz, last_time timestamptz, ids uuid[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
AS $$
BEGIN
    PERFORM ration.renew_rollup_lease(token);
    UPDATE ration.rollup_state SET round_start = first_time, round_end = last_time, batch_ids = ids;
END $$;
