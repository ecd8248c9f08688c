SELECT repair_count, coalesce(extract(epoch FROM first_use_stale_until) * 1000000, 0)::bigint FROM ration.audit_state;
