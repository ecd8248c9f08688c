-- Returns, in order, up to $3 of the accounts after the id $2 that have a counter and a revision after $1.
-- It skips from each account of the counters to the next, because DISTINCT could scan the table for each page.
WITH RECURSIVE counted (account) AS (
    SELECT min(account) FROM ration.counters WHERE account > $2
    UNION ALL
    SELECT (SELECT min(c.account) FROM ration.counters AS c WHERE c.account > counted.account) FROM counted WHERE account IS NOT NULL
)
SELECT ARRAY(SELECT account FROM counted WHERE (SELECT a.revision FROM ration.account_records AS a WHERE a.id = counted.account) > $1 LIMIT $3)
