SELECT limit_id, period, subject, slot, used, granted, ends_at
FROM ration.pruned_totals
WHERE (limit_id, period, subject, slot) > ($1, $2, $3, $4)
ORDER BY limit_id, period, subject, slot
LIMIT $5;
