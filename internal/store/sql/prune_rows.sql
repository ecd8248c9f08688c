-- A template: the table, what makes a row old, and how to lock it. Deletes the old
-- rows from block $2 up to block $3, unless $4. That needs no index. It also finds
-- the next row, so that the blocks which an earlier prune emptied are scanned once.
WITH old AS (
    SELECT ctid FROM ration.%[1]s WHERE ctid >= $2 AND ctid < $3 AND %[2]s
), deleted AS (
    DELETE FROM ration.%[1]s WHERE NOT $4 AND ctid = ANY (ARRAY(
        SELECT ctid FROM ration.%[1]s WHERE ctid = ANY (ARRAY(SELECT ctid FROM old)) AND %[2]s %[3]s
    )) RETURNING true
)
SELECT CASE WHEN $4 THEN (SELECT count(*) FROM old) ELSE (SELECT count(*) FROM deleted) END,
       (SELECT ctid FROM ration.%[1]s WHERE ctid >= $3 LIMIT 1);
