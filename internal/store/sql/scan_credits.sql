-- As scan_counters.sql does. A balance cannot be used after ends_at, so an earlier one is returned as the expiry.
SELECT snapshot, page.*
FROM pg_current_snapshot() AS snapshot
LEFT JOIN (
    SELECT limit_id, subject, granted_at, id, amount, allocated, revoked_at IS NOT NULL,
           CASE WHEN allocated < amount AND revoked_at IS NULL THEN nullif(least(until, greatest(ends_at, granted_at)), 'infinity') ELSE until END
    FROM ration.credit_balances
    WHERE (limit_id, subject, granted_at) > ($1, $2, $3)
    ORDER BY limit_id, subject, granted_at
    LIMIT $4
) AS page ON true
ORDER BY limit_id, subject, granted_at;
