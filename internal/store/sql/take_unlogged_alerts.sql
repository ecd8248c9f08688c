UPDATE ration.alerts SET logged = true
WHERE id = ANY (ARRAY(SELECT id FROM ration.alerts WHERE id = ANY ($1) AND NOT logged FOR UPDATE SKIP LOCKED))
RETURNING *
