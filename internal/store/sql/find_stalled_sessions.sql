-- Returns the sessions named $1 that hold locks in schema $2 while their replica sends
-- nothing: writers after 2 s, and readers, which only delay vacuum, after 30 s. It
-- terminates those whose pid is in $3.
-- idle_in_transaction_session_timeout misses a replica that stopped with a pipeline
-- half sent, because its session does not count as idle.
SELECT a.pid, CASE WHEN a.pid = ANY ($3::integer[]) THEN pg_terminate_backend(a.pid) ELSE false END
FROM pg_stat_activity AS a
WHERE a.application_name = $1 AND a.usename = session_user AND a.datname = current_database()
  AND a.wait_event IN ('ClientRead', 'ClientWrite')
  AND a.xact_start IS NOT NULL AND a.state_change < clock_timestamp() - interval '2 seconds'
  AND EXISTS (
      SELECT FROM pg_locks AS l JOIN pg_class AS c ON c.oid = l.relation JOIN pg_namespace AS n ON n.oid = c.relnamespace
      WHERE l.pid = a.pid AND n.nspname = $2
        AND (l.mode <> 'AccessShareLock' OR a.state_change < clock_timestamp() - interval '30 seconds')
  );
