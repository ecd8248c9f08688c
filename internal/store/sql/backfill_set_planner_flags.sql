-- Sets the flags to $1 in this transaction, or resets them if it is null.
-- On Citus, naming a table propagates the settings to the worker that has the rows.
SELECT set_config(name, $1::text, true), set_config('work_mem', '64MB', true)
FROM ration.settings, unnest(ARRAY['enable_seqscan', 'enable_hashjoin', 'enable_mergejoin', 'jit']) AS name;
