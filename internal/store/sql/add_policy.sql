INSERT INTO ration.policies (version, applied_at, actor, source) SELECT $1, now, $2, $3 FROM ration.clock;
