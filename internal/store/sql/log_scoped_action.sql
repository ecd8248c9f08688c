INSERT INTO ration.actions (at, id, kind, actor, detail, scope)
SELECT now, (SELECT coalesce(max(id), 0) + 1 FROM ration.actions WHERE at = now), $1, $2, $3, $4 FROM ration.clock;
