SELECT DISTINCT @period::timestamptz, subject
FROM (
    SELECT limit_id, subject, true AS is_included FROM ration.overrides
    UNION ALL
    SELECT limit_id, subject, allocated < amount AND revoked_at IS NULL FROM ration.credit_balances
) AS s
WHERE limit_id = @limit AND subject > @subject AND is_included
  AND starts_with(subject, @prefix) AND strpos(subject, @user) > 0 AND strpos(subject, @account) > 0
ORDER BY subject
LIMIT @count;
