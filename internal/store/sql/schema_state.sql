-- Describes schema $1. $2 is the installed name of one of this program's functions.
SELECT EXISTS (SELECT FROM pg_get_keywords() WHERE word = $1::text AND catcode <> 'U') AS is_keyword,
       n.oid IS NOT NULL AS "exists",
       EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'migrations') AS has_migrations_table,
       EXISTS (SELECT FROM pg_proc WHERE pronamespace = n.oid AND proname = $2::text) AS has_functions
FROM (VALUES (true)) AS one_row
LEFT JOIN pg_namespace AS n ON n.nspname = $1::text;
