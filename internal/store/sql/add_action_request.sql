INSERT INTO ration.action_requests (kind, request_id, arguments_sha256, changed) VALUES ($1, $2, $3, $4);
