INSERT INTO ration.overrides AS o (limit_id, subject, max, until)
VALUES ($1, $2, $3, $4)
ON CONFLICT (limit_id, subject) DO UPDATE SET max = excluded.max, until = excluded.until
WHERE (o.max, o.until) IS DISTINCT FROM (excluded.max, excluded.until);
