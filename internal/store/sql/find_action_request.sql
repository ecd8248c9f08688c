SELECT arguments_sha256 = $3, changed FROM ration.action_requests WHERE kind = $1 AND request_id = $2;
