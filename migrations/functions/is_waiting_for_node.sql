-- Returns whether another Citus node is running a statement for the session with pid backend.
-- Postgres reports that as a wait for the client, so the session appears to be stalled.
CREATE FUNCTION ration.is_waiting_for_node(backend integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF to_regclass('pg_catalog.citus_stat_activity') IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM citus_stat_activity
        WHERE global_pid = citus_calculate_gpid(citus_nodeid_for_gpid(citus_backend_gpid()), backend)
          AND is_worker_query AND (state = 'active' OR state_change > statement_timestamp() - interval '1 second')
    );
END $$;
