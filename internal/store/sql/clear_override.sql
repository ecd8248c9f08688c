DELETE FROM ration.overrides WHERE limit_id = $1 AND subject = $2;
