-- The indexes by which the history is read. Every Reserve pays for them, so they are minimal.

-- For ranges of time. A summary keeps several intervals, so a new row in space that prune has freed
-- does not make it match all the times in between.
CREATE INDEX IF NOT EXISTS history_at ON ration.history
USING brin (at timestamptz_minmax_multi_ops (values_per_range = 16)) WITH (pages_per_range = 64);

-- Every range query reads the pages that no vacuum has summarized. By default they grow to a fifth of the table.
ALTER TABLE ration.history SET (autovacuum_vacuum_insert_scale_factor = 0, autovacuum_vacuum_insert_threshold = 100000);

-- For one user's reservations. The UTC day leads the key, so writes touch only the current day's
-- pages however long the history is. text_pattern_ops compares bytes, which is faster than a collation.
-- The second condition is always true, and any comparison of the day implies it. Without it, a batch's
-- lookup of a first event by key could be planned as a scan of this whole index while it is small.
CREATE INDEX IF NOT EXISTS history_day_user ON ration.history
(((coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date), user_id text_pattern_ops)
WHERE step = 0 AND (coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date IS NOT NULL;

-- For two kinds of rare rows: backdated records, by their time, and operators' events, which have
-- no occurred_at. Only an operator's event on a reservation repeats its user_id.
-- They share one index because each index costs every batch a few microseconds.
CREATE INDEX IF NOT EXISTS history_rare_rows ON ration.history (occurred_at, at)
WHERE occurred_at IS NOT NULL OR kind IN ('grant', 'revoke', 'adjust') OR step > 0 AND user_id IS NOT NULL;

-- Every open reservation is in the expiry queue, so none is older than the minimum of this column.
ALTER TABLE ration.expiry_queue ADD COLUMN created_at timestamptz NOT NULL DEFAULT '-infinity';
CREATE INDEX expiry_queue_created_at ON ration.expiry_queue (created_at);
COMMENT ON COLUMN ration.expiry_queue.created_at IS 'A lower bound on the time at which the reservations in ids were made.';
