-- Adds the events from $1 up to $2 to the progress of migration $3. The lease makes a prune wait,
-- which would otherwise force the backfill to start again.
WITH lease AS (
    INSERT INTO ration.readers (id, until) VALUES ('00000000-0000-0000-0000-000000000000', statement_timestamp() + interval '1 minute')
    ON CONFLICT (id) DO UPDATE SET until = excluded.until
)
UPDATE ration.backfill_progress
SET filled_until = $2,
    checksum = checksum # (SELECT coalesce(bit_xor(uuid_hash_extended(id, step)), 0) FROM ration.history WHERE at >= $1 AND at < $2)
WHERE version = $3;
