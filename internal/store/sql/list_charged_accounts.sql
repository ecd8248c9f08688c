-- Returns the first $2 accounts after $1 that are in the sums or in their queue. It skips from each
-- account of the sums to the next.
WITH RECURSIVE stored (account, account_count) AS (
    SELECT min(account), 1 FROM ration.account_spend_by_day WHERE account > $1
    UNION ALL
    SELECT (SELECT min(s.account) FROM ration.account_spend_by_day AS s WHERE s.account > stored.account), account_count + 1
    FROM stored WHERE account IS NOT NULL AND account_count < $2
), bound AS (
    SELECT max(account) AS account FROM stored HAVING count(account) = $2
)
SELECT account FROM stored WHERE account IS NOT NULL
UNION
SELECT queued COLLATE "C" FROM (SELECT unnest(account) AS queued FROM ration.rollup_queue) AS q
WHERE queued COLLATE "C" > $1 AND coalesce(queued COLLATE "C" < (SELECT account FROM bound), true)
ORDER BY 1
LIMIT $2;
