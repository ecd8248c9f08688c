SELECT xmin, ctid, * FROM ration.history WHERE (id, step) > ($1, $2) AND id <= $3 ORDER BY id, step LIMIT $4;
