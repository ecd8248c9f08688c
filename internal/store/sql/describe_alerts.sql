-- "taken" is the rows that an update of ration.alerts returned.
SELECT a.id::text, a.at, l.name, l.unit, a.shadow, a.subject, nullif(a.window_start, 'epoch'), a.threshold, a.used, a.max, a.attempts,
       coalesce(now() - a.first_attempt_at, '0')
FROM taken AS a
JOIN ration.limits AS l ON l.id = a.limit_id
ORDER BY a.at, a.threshold
