-- The revision rises as in write_batch, so a batch that read the row before this must retry.
UPDATE ration.counters AS c
SET used = @used, reserved = @reserved, granted = @granted, timeline = @timeline,
    allocations = nullif(@allocations::text, '')::bigint[],
    memo = CASE WHEN @keep_memo THEN c.memo END,
    account = coalesce(c.account, nullif(@account, '')),
    ends_at = coalesce(nullif(@ends_at::timestamptz, 'epoch'), c.ends_at),
    revision = greatest(c.revision + 1, @now)
WHERE (limit_id, period, subject) = (@limit_id, @period, @subject);
