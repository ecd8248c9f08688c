-- This table exists only during an upgrade. Each row is one migration's backfill: checksum covers
-- the keys of the events before filled_until, as they were when they were filled in. pruned_before
-- is the cut at the time when the pruned events were filled in.
CREATE TABLE IF NOT EXISTS ration.backfill_progress (
    version       integer     PRIMARY KEY,
    script_hash   bytea       NOT NULL,
    filled_until  timestamptz NOT NULL DEFAULT '0001-01-01 00:00 UTC',
    checksum      bigint      NOT NULL DEFAULT 0,
    pruned_before timestamptz
);
