-- In a schema that Citus has distributed, delegates the functions to its worker, where
-- their settings apply and their statements cross no network. Citus cannot make generic plans
-- for them, so this removes force_generic_plan, which thus marks the functions not yet delegated.
--
-- Citus copies a grant on a view to the workers only if the statement names the view, so this repeats each one.
DO $$
DECLARE
    counters constant regclass := 'ration.counters';
    routine  regprocedure;
    command  text;
BEGIN
    IF to_regclass('pg_catalog.pg_dist_partition') IS NULL THEN
        RETURN;
    END IF;
    FOR routine IN
        SELECT f.oid
        FROM pg_dist_partition AS d
        JOIN pg_class AS t ON t.oid = d.logicalrelid
        JOIN pg_proc AS f ON f.pronamespace = t.relnamespace
        WHERE d.logicalrelid = counters AND 'plan_cache_mode=force_generic_plan' = ANY (f.proconfig)
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = auto', routine);
        PERFORM create_distributed_function(routine, colocate_with => counters::text);
    END LOOP;
    FOR command IN
        SELECT format('GRANT SELECT ON %s TO %s', v.oid::regclass, acl.grantee::regrole)
        FROM pg_dist_partition AS d
        JOIN pg_class AS t ON t.oid = d.logicalrelid
        JOIN pg_class AS v ON (v.relnamespace, v.relowner, v.relkind) = (t.relnamespace, t.relowner, 'v'),
        aclexplode(v.relacl) AS acl
        WHERE d.logicalrelid = counters AND acl.privilege_type = 'SELECT' AND acl.grantee NOT IN (0, v.relowner) -- 0 is PUBLIC
    LOOP
        EXECUTE command;
    END LOOP;
END $$;
