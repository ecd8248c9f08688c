-- $1 is a JSON object of files in base64. They belong to the latest update.
INSERT INTO ration.time_zone_rules (update_id, name, tzif)
SELECT (SELECT max(id) FROM ration.time_zone_updates), key, decode(value, 'base64')
FROM json_each_text($1)
