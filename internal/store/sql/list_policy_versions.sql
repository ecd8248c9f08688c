SELECT version, (extract(epoch FROM applied_at) * 1000000)::bigint FROM ration.policies ORDER BY version;
