-- Locks a counter, and inserts it with the maximum $4 if it is missing.
INSERT INTO ration.counters AS c (limit_id, period, subject, max) VALUES ($1, $2, $3, $4)
ON CONFLICT (limit_id, period, subject) DO UPDATE SET revision = c.revision
RETURNING used, reserved, granted, timeline, memo::text, allocations;
