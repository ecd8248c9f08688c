-- This is one statement, so that the snapshot is that of the page. An empty page still returns one row, with the snapshot.
SELECT snapshot, page.*
FROM pg_current_snapshot() AS snapshot
LEFT JOIN (
    SELECT limit_id, period, subject, used, reserved, granted, timeline, memo, allocations
    FROM ration.counters
    WHERE (limit_id, period, subject) > ($1, $2, $3)
    ORDER BY limit_id, period, subject
    LIMIT $4
) AS page ON true
ORDER BY limit_id, period, subject;
