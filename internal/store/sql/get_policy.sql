-- Returns version $1 of the policy, or the one in force if $1 is zero.
SELECT version, applied_at, actor, source
FROM ration.policies
WHERE $1::integer IN (version, 0)
ORDER BY version DESC
LIMIT 1;
