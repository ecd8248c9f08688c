-- Stores part $2 of the upload $1, and deletes the parts of other uploads that were abandoned.
WITH abandoned AS (DELETE FROM ration.account_uploads WHERE uploaded_at < now() - interval '1 day' AND upload_id <> $1)
INSERT INTO ration.account_uploads (upload_id, part_number, data) VALUES ($1, $2, $3)
ON CONFLICT (upload_id, part_number) DO UPDATE SET data = excluded.data, uploaded_at = excluded.uploaded_at
