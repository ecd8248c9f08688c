-- Begins a transaction of `migrate`, with settings that do not depend on those of the role.
BEGIN ISOLATION LEVEL READ COMMITTED;
-- Every call queues behind a request for a table lock, so the request must time out soon.
SET LOCAL lock_timeout = '200ms';
SET LOCAL statement_timeout = 0;
-- This releases the locks of a migrator that has stalled or lost its network.
SET LOCAL idle_in_transaction_session_timeout = '30s';
-- Replicas terminate idle transactions whose application_name is "ration".
SET LOCAL application_name = 'ration migrate';
-- Citus cannot create a function after a parallel statement in the same transaction.
SET LOCAL citus.multi_shard_modify_mode = 'sequential';
-- Postgres 17 added this setting.
SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout';
-- This cancels a long statement of a migrator that was killed. Windows does not support it.
SELECT set_config('client_connection_check_interval', '1s', true) WHERE version() !~* 'windows|mingw|visual|msvc';
