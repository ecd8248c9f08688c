-- Returns the first event and the last events of each reservation in ids.
CREATE FUNCTION ration.read_history(ids uuid[], last_event_count integer) RETURNS SETOF ration.history
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
BEGIN
    RETURN QUERY
    SELECT events.*
    FROM (SELECT unnest(ids) AS id) AS requested,
    LATERAL (
        (SELECT * FROM ration.history AS h WHERE h.id = requested.id AND h.step = 0)
        UNION ALL
        (SELECT * FROM ration.history AS h WHERE h.id = requested.id AND h.step > 0 ORDER BY h.step DESC LIMIT last_event_count)
    ) AS events;
END $$;
