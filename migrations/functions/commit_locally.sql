-- Makes this transaction's commit wait for the local disk but for no standby, and returns the
-- server's id. The caller must then run commit_barrier and get the same id from it.
--
-- The level is not 'off', because crash recovery would lose such a commit and keep the id.
CREATE FUNCTION ration.commit_locally() RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    -- On Citus, selecting from a table runs each function on the worker that has the rows.
    PERFORM set_config('synchronous_commit', 'local', true) FROM ration.settings;
    RETURN (SELECT pg_postmaster_start_time() FROM ration.settings);
END $$;
