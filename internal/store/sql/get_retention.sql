SELECT pruned_before,
       pruned_before IS NOT NULL OR (SELECT min(hour) FROM ration.total_spend_by_hour) IS NOT NULL
           OR (SELECT min(hour) FROM ration.refusals_by_hour) IS NOT NULL OR (SELECT min(at) FROM ration.expiry_queue) IS NOT NULL
FROM ration.pruned;
