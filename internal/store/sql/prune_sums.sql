-- A template: the table, and the first column of its key. Deletes up to $3 rows from
-- the time $1 until $2, and returns their count and the last time. Starting the next page there keeps it
-- from walking through the dead index entries of all the earlier ones.
WITH deleted AS (
    DELETE FROM ration.%[1]s WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ration.%[1]s WHERE %[2]s >= $1 AND %[2]s < $2
        ORDER BY %[2]s LIMIT $3 FOR UPDATE SKIP LOCKED
    )) RETURNING %[2]s
)
SELECT count(*), coalesce(max(%[2]s), $1) FROM deleted;
