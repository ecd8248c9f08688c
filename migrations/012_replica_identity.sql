-- Postgres refuses UPDATE and DELETE on a published table that has no replica identity.
-- These tables have no primary key, and an index would add a write to every batch.

ALTER TABLE ration.actions REPLICA IDENTITY FULL;
ALTER TABLE ration.expiry_queue REPLICA IDENTITY FULL;
ALTER TABLE ration.pauses REPLICA IDENTITY FULL;
