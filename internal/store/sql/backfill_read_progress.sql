SELECT filled_until FROM ration.backfill_progress WHERE version = $1 AND script_hash = $2;
