DELETE FROM ration.pauses WHERE user_id = $1 AND labels = $2;
