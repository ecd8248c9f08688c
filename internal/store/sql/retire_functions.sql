-- Returns the statements that make the installed functions of schema $1 raise an error: those
-- with a version in their names, and those of stored format 1, which migrations 003 to 009 create.
-- Dropping them would stop an older replica too, but its log would not say why.
SELECT format(
    'CREATE OR REPLACE FUNCTION %I.%I(%s) RETURNS %s LANGUAGE plpgsql %s AS %L',
    n.nspname, f.proname, pg_get_function_arguments(f.oid), pg_get_function_result(f.oid),
    CASE WHEN f.proname ~ '^check_version_' THEN 'STABLE' END, -- Citus refuses a volatile function in the WHERE of a write.
    $body$ BEGIN
        RAISE SQLSTATE 'RA100' USING MESSAGE =
            'a newer release of Ration has migrated the schema, so this replica refuses writes: replace it with that release';
    END $body$
)
FROM pg_proc AS f
JOIN pg_namespace AS n ON n.oid = f.pronamespace
WHERE n.nspname = $1 AND f.prosrc NOT LIKE '%this replica refuses writes%' AND (
    f.proname ~ '_v[0-9]+_[0-9a-f]{8}$' OR f.proname IN (
        'commit_durably', 'confirm', 'drop_counters', 'fold', 'is_counter', 'keep_reservation', 'lock_counters',
        'make_counters', 'read_counters', 'read_history', 'take_due', 'write_batch'
    )
);
