UPDATE ration.settings SET clock_stopped_at = $1
FROM ration.settings AS previous
WHERE NOT settings.served
RETURNING previous.clock_stopped_at;
