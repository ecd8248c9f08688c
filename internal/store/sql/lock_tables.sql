-- Returns the statement that locks the views and tables of schema $1. Views come first, in
-- the order of a query, and clock before all, because every batch starts by reading it.
SELECT 'LOCK TABLE ' || string_agg(c.oid::regclass::text, ', ' ORDER BY c.relname <> 'clock', c.relkind <> 'v', c.relname)
FROM pg_class AS c
JOIN pg_namespace AS n ON n.oid = c.relnamespace
WHERE n.nspname = $1 AND c.relkind IN ('v', 'r', 'p') AND pg_has_role(c.relowner, 'USAGE');
