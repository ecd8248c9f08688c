-- The first $2 accounts that start with $1, found as in search_users.sql.
WITH RECURSIVE matches (position, account, lower_bound) AS (
    SELECT 0, NULL::text COLLATE "C", $1::text COLLATE "C"
    UNION ALL
    SELECT position + 1, next.account, next.account || chr(1)
    FROM matches, LATERAL (
        SELECT least(
            (SELECT min(id) FROM ration.account_records WHERE id >= lower_bound AND NOT is_removed),
            (SELECT min(account) FROM ration.account_spend_by_day WHERE account >= lower_bound),
            (SELECT min(account) FROM ration.refusals WHERE account >= lower_bound)
        ) AS account
        OFFSET 0
    ) AS next
    WHERE position < $2 AND starts_with(next.account, $1)
)
SELECT account FROM matches WHERE position > 0 ORDER BY position;
