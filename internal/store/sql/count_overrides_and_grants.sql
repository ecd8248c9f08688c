-- For limit $1 at time $3: the overrides in force, and the credits with a balance plus the counters of the
-- periods from $2 on with part of a grant left. Usage counts against the maximum first, then against grants.
SELECT (SELECT count(*) FROM ration.overrides WHERE limit_id = $1 AND coalesce(until > $3, true)),
       (SELECT count(*) FROM ration.credit_balances WHERE limit_id = $1 AND ends_at > $3 AND allocated < amount AND revoked_at IS NULL) + count(*)
FROM ration.counters AS c
LEFT JOIN ration.overrides AS o ON (o.limit_id, o.subject) = (c.limit_id, c.subject) AND coalesce(o.until > $3, true)
WHERE c.limit_id = $1 AND c.period >= $2 AND c.granted > 0 AND coalesce(c.ends_at > $3, true)
  AND c.used - c.granted < greatest(coalesce(o.max, c.max), 0);
