-- Returns the first $4 keys of limit $1 after ($2, $3).
SELECT DISTINCT period, subject FROM ration.pruned_totals WHERE limit_id = $1 AND (period, subject) > ($2, $3) ORDER BY period, subject LIMIT $4;
