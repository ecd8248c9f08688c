-- Moves a grant of $5 on a first-use counter from the slot that ends at $3 to the one that ends at $4,
-- in the totals to which the audit adds the history.
INSERT INTO ration.pruned_totals AS c (limit_id, period, subject, slot, ends_at, used, granted)
VALUES ($1, 'epoch', $2, $3, $3, 0, -$5::bigint), ($1, 'epoch', $2, $4, $4, 0, $5)
ON CONFLICT (limit_id, period, subject, slot) DO UPDATE SET granted = c.granted + excluded.granted;
