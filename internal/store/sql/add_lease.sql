-- A job that was killed leaves its row, so expired rows are deleted here as well as by a prune.
WITH forgotten AS (DELETE FROM ration.readers WHERE until < statement_timestamp() - interval '1 day')
INSERT INTO ration.readers (id, until) VALUES ($1, statement_timestamp() + $2::interval);
