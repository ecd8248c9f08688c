-- The timeout releases this lock, and any on counters, if this replica stalls.
SELECT coalesce(extract(epoch FROM pruned_before) * 1000000, 0)::bigint AS unix_micros,
       set_config('idle_in_transaction_session_timeout', '5s', true)
FROM ration.pruned
WHERE ration.check_version()
FOR UPDATE;
