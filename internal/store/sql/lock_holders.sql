-- Returns the transactions that hold locks on relations of schema $1, and their process ids.
-- Unless $2 is null, only the transactions in it are considered.
SELECT coalesce(array_agg(DISTINCT l.virtualtransaction), '{}'), coalesce(string_agg(DISTINCT l.pid::text, ', '), '')
FROM pg_locks AS l
JOIN pg_database AS d ON d.oid = l.database
JOIN pg_class AS c ON c.oid = l.relation
JOIN pg_namespace AS n ON n.oid = c.relnamespace
WHERE d.datname = current_database() AND n.nspname = $1 AND l.granted
  AND ($2::text[] IS NULL OR l.virtualtransaction = ANY ($2));
