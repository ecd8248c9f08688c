INSERT INTO ration.history (id, step, at, kind, actor, labels, terms)
SELECT gen_random_uuid(), 0, now, 'adjust', $1, $2, $3 FROM ration.clock;
