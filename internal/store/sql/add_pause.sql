INSERT INTO ration.pauses (user_id, labels, paused_at, actor) SELECT $1, $2, now, $3 FROM ration.clock;
