-- Returns the first $4 subjects of limit $1 after $3. An override has no period, so $2 is returned as it is.
SELECT $2::timestamptz, subject FROM ration.overrides WHERE limit_id = $1 AND subject > $3 ORDER BY subject LIMIT $4;
