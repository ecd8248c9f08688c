-- The reservations that an operator has changed since $1, by the index history_rare_rows.
SELECT array_agg(id) FROM ration.history WHERE occurred_at IS NULL AND at >= $1 AND step > 0 AND user_id IS NOT NULL;
