-- Returns whether the index with the qualified name $1 exists, and whether it is valid.
SELECT count(*) > 0, coalesce(bool_and(indisvalid), false) FROM pg_index WHERE indexrelid = to_regclass($1::text);
