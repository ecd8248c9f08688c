INSERT INTO ration.backfill_progress (version, script_hash) VALUES ($1, $2)
ON CONFLICT (version) DO UPDATE
SET script_hash = excluded.script_hash, filled_until = excluded.filled_until, checksum = excluded.checksum, pruned_before = NULL
RETURNING filled_until;
