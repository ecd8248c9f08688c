DROP TABLE IF EXISTS ration.backfill_progress;
-- This is the lease of backfill_advance.sql.
DELETE FROM ration.readers WHERE id = '00000000-0000-0000-0000-000000000000';
