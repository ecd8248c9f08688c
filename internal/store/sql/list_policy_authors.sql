-- The $2 highest versions below $1. A version's event is written just after it.
SELECT version, applied_at, actor, coalesce((
    SELECT detail ->> 'message' FROM ration.actions AS a
    WHERE kind = 'policy' AND a.at >= p.applied_at AND detail -> 'version' = to_jsonb(p.version)
    ORDER BY a.at LIMIT 1
), '')
FROM ration.policies AS p
WHERE version < $1
ORDER BY version DESC
LIMIT $2;
