-- CREATE INDEX CONCURRENTLY cannot run in a transaction, so it needs settings of the session. $1 is the
-- process id that the client was told. A pooler tells another, and its sessions must not be changed.
SELECT set_config(name, '0', false) FROM pg_settings
WHERE name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout') AND pg_backend_pid() = $1::bigint;
