-- Makes this transaction's commit wait for the disk and for any synchronous standby,
-- whatever the server, the database or the role is set to. On Citus it must run on
-- the worker, so an explicit transaction selects it from a table.
CREATE FUNCTION ration.commit_durably() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    -- A warning is the only sign that the wait for a standby was cancelled.
    PERFORM set_config('client_min_messages', 'warning', true);
END $$;
