SELECT period, subject
FROM ration.counters
WHERE limit_id = @limit AND (period, subject) > (@period, @subject) AND period BETWEEN @period AND @last_period
  AND starts_with(subject, @prefix) AND strpos(subject, @user) > 0 AND strpos(subject, @account) > 0
ORDER BY period, subject
LIMIT @count;
