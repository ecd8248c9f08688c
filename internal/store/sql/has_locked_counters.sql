-- Returns whether a session may have locked the counters of schema $2 for longer than a batch does.
-- The xact_start of another role is hidden, so such a session counts unless its application_name is $1.
SELECT EXISTS (
    SELECT FROM pg_locks AS l JOIN pg_stat_activity AS a USING (pid)
    JOIN pg_class AS c ON c.oid = l.relation JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE n.nspname = $2 AND c.relname = 'counters' AND l.mode IN ('RowShareLock', 'RowExclusiveLock')
      AND a.datname = current_database()
      AND coalesce(a.xact_start < clock_timestamp() - interval '500 ms', a.application_name <> $1)
);
