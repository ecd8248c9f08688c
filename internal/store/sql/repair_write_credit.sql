-- Every window reads the credit until it expires, which is always safe.
INSERT INTO ration.credit_balances AS c (limit_id, subject, granted_at, id, amount, allocated, until, revoked_at, ends_at)
VALUES (
    @limit_id, @subject, @granted_at, @id, @amount, greatest(0, @allocated_delta::bigint), nullif(@until::timestamptz, 'epoch'),
    CASE WHEN @is_revoked THEN @granted_at::timestamptz END, coalesce(nullif(@until::timestamptz, 'epoch'), 'infinity')
)
ON CONFLICT (limit_id, subject, granted_at) DO UPDATE
SET amount = excluded.amount, allocated = greatest(0, c.allocated + @allocated_delta::bigint), until = excluded.until, ends_at = excluded.ends_at,
    revoked_at = CASE WHEN @sets_revoked THEN excluded.revoked_at ELSE c.revoked_at END;
