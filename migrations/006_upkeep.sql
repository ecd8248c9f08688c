-- What replicas do between batches.

-- Takes up to that many rows whose time is up, and returns the reservations in them
-- that are still open. Those stay due, a second later, in case the caller dies.
CREATE FUNCTION ration.take_due(max_rows integer, OUT taken integer, OUT expired uuid[])
LANGUAGE plpgsql AS $$
DECLARE
    due_by timestamptz := (SELECT now FROM ration.clock);
BEGIN
    WITH rows AS (
        DELETE FROM ration.due
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM ration.due WHERE at <= due_by ORDER BY at LIMIT max_rows FOR UPDATE SKIP LOCKED
        ))
        RETURNING ids
    )
    SELECT (SELECT count(*) FROM rows), ARRAY(
        SELECT r.id FROM (SELECT unnest(ids) AS id FROM rows) AS r
        WHERE (SELECT h.expires_at FROM ration.history AS h WHERE h.id = r.id ORDER BY h.step DESC LIMIT 1) <= due_by
    )
    INTO taken, expired;

    -- In small rows, so that what one call of this function returns stays bounded.
    INSERT INTO ration.due (at, ids)
    SELECT due_by + interval '1 second', expired[first : first + 127]
    FROM generate_series(1, cardinality(expired), 128) AS first;
END $$;

-- Whether another node of Citus is working for a session. Postgres shows a wait for
-- a node as one for the client, so such a session looks like a frozen replica's.
CREATE FUNCTION ration.waits_for_a_node(backend integer) RETURNS boolean LANGUAGE plpgsql AS $$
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
