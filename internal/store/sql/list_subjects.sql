-- Up to $5 subjects with a counter of limit $1 in a period from $2 to $3. If $4, each account has its own
-- periods, so those that have ended by $3 are left out, and a subject can have several.
SELECT subject, coalesce(account, '')
FROM ration.counters
WHERE limit_id = $1 AND period BETWEEN $2 AND $3 AND (NOT $4 OR coalesce(ends_at > $3, true))
ORDER BY period, subject
LIMIT $5;
