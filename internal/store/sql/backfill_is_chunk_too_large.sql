-- Returns whether more than $3 events are from $1 up to $2.
SELECT count(*) > 0 FROM (SELECT FROM ration.history WHERE at >= $1 AND at < $2 OFFSET $3 LIMIT 1) AS excess;
