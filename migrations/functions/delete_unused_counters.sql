-- Deletes those of the counters that lock_counters created and no batch has written.
CREATE FUNCTION ration.delete_unused_counters(limit_ids integer[], periods timestamptz[], subjects text[])
RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
BEGIN
    DELETE FROM ration.counters AS c
    USING (SELECT unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject) AS k
    WHERE c.revision = 0 AND c.ctid = (
        SELECT stored.ctid FROM ration.counters AS stored
        WHERE ration.has_counter_key(stored.limit_id, stored.period, stored.subject, k.limit_id, k.period, k.subject)
        ORDER BY ration.locator(stored.limit_id, stored.period, stored.subject) DESC LIMIT 1
    );
END $$;
