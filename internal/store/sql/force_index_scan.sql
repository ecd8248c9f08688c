-- Makes the planner use the index in this transaction. With stale statistics, it could scan the table for each page.
-- On Citus, naming a table propagates the settings to the worker that has the rows.
SELECT set_config('enable_indexscan', 'on', true), set_config(name, 'off', true)
FROM ration.settings, unnest(ARRAY['enable_seqscan', 'enable_bitmapscan', 'jit']) AS name;
