INSERT INTO ration.actions (at, kind, actor, detail) SELECT $1, 'override', 'ration', jsonb_array_elements($2);
