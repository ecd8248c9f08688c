-- Is part of every step of a round. It increments the lease's token, or raises SQLSTATE RA002 if
-- that is not token: another replica has taken the lease, or a failover has lost a step.
CREATE FUNCTION ration.renew_rollup_lease(token bigint) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
AS $$
BEGIN
    UPDATE ration.rollup_state SET lease_token = token + 1, lease_renewed_at = now() WHERE lease_token = token;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'RA002' USING MESSAGE = 'this replica has lost the lease of the rollup; the next holder resumes the round';
    END IF;
    PERFORM ration.check_version();
    -- A step need not be durable: one that a crash loses is repeated.
    PERFORM set_config('synchronous_commit', 'off', true);
END $$;
