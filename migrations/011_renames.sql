ALTER TABLE ration.due RENAME TO expiry_queue;
ALTER INDEX ration.due_at RENAME TO expiry_queue_at;
ALTER TABLE ration.carried RENAME TO pruned_totals;
ALTER INDEX ration.carried_pkey RENAME TO pruned_totals_pkey;

-- A replica of stored format 1 prunes and audits without calling any function that `migrate`
-- retires. Each of those transactions starts by reading this column, so its old name must go.
ALTER TABLE ration.pruned RENAME COLUMN before TO pruned_before;
