-- Returns no row if the number of repairs is no longer $1. The first timeout bounds the wait
-- for a counter, and the second releases that counter if this replica stalls.
-- Citus allows no volatile function in RETURNING.
WITH counted AS (UPDATE ration.audit_state SET repair_count = repair_count + 1 WHERE repair_count = $1 RETURNING true)
SELECT set_config('lock_timeout', '2s', true), set_config('idle_in_transaction_session_timeout', '2s', true) FROM counted;
