-- Returns up to $4 accounts after the id $3 that have the prefix $1 and, unless it is empty, the
-- plan $2. The columns are those of read_accounts.sql.
SELECT id, plan, seats, billing_anchor, timezone, maximums, true, schedule, updated_at,
       (SELECT accounts_revision FROM ration.settings), (SELECT max(id) FROM ration.time_zone_updates)
FROM ration.account_records
WHERE starts_with(id, $1) AND id > $3 AND NOT is_removed AND ($2 = '' OR lower(plan) = lower($2))
ORDER BY id
LIMIT $4
