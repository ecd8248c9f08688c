-- The second condition is written so that it is a filter, and only the first one searches the index.
SELECT xmin, ctid, * FROM ration.history WHERE id = ANY ($3) AND (id > $1 OR id = $1 AND step > $2) ORDER BY id, step LIMIT $4;
