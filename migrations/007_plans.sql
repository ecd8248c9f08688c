-- A plan made while the tables were small is many times slower once they have
-- grown, so leave the planner nothing to choose but index lookups. The lock timeout
-- keeps one row that somebody holds from stopping every caller. It is for each
-- lock, and replicas queue behind one another, so callers can feel it three times over.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'ration.read_history', 'ration.read_counters', 'ration.lock_counters', 'ration.drop_counters',
        'ration.write_batch', 'ration.confirm', 'ration.take_due'
    ] LOOP
        EXECUTE format($alter$
            ALTER FUNCTION %s
            SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
            SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
            SET enable_hashjoin = off SET enable_mergejoin = off
        $alter$, name);
    END LOOP;
END $$;
