-- Deletes the rows at the locations $1, and returns their ids. The caller must check those, because
-- other rows can have taken the locations since it read them.
WITH deleted AS (DELETE FROM ration.history WHERE ctid = ANY ($1) AND at < $2 RETURNING id)
SELECT array_agg(id) FROM deleted;
