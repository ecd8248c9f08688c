SELECT r.last_at, r.user_id, r.limit_name, r.reason, r.shadow, r.count, r.cost, r.used, r.reserved, r.max,
       r.retry_at, r.labels, coalesce(r.account, ''), coalesce(l.unit, ''), l.per
FROM (SELECT * FROM ration.refusals WHERE user_id = $1 AND minute <= $2 ORDER BY minute DESC, last_at DESC, shadow, limit_name, reason LIMIT $3) AS r
LEFT JOIN ration.limits AS l ON l.name = r.limit_name
ORDER BY r.minute DESC, r.last_at DESC, r.shadow, r.limit_name, r.reason;
