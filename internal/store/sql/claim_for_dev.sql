-- The offset is in seconds, because an interval in days would follow daylight saving.
-- Citus does not allow now() inside coalesce.
UPDATE ration.settings
SET clock_offset = coalesce(requested.clock_offset, settings.clock_offset)
FROM (SELECT make_interval(secs => extract(epoch FROM $1::timestamptz - now())) AS clock_offset) AS requested
WHERE NOT served;
