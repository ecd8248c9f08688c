-- Returns false if another process is migrating schema $1.
SELECT pg_try_advisory_xact_lock(hashtext('ration migrate'), hashtext($1));
