-- Makes the planner find rows by their ctid in this transaction.
-- On Citus, naming a table propagates the settings to the worker that has the rows.
SELECT set_config(name, 'off', true)
FROM ration.settings, unnest(ARRAY['enable_seqscan', 'enable_bitmapscan', 'enable_indexscan', 'jit']) AS name;
