-- The documented views of the operators' rules. The plain names belong to their tables.

CREATE VIEW ration.active_overrides AS
SELECT l.name AS limit_name,
       o.subject,
       CASE l.unit WHEN 'usd' THEN ration.dollars(nullif(o.max, 9223372036854775807)) ELSE nullif(o.max, 9223372036854775807) END AS max,
       l.unit,
       o.until
FROM ration.overrides AS o
JOIN ration.limits AS l ON l.id = o.limit_id
WHERE o.until IS NULL OR o.until > (SELECT now FROM ration.clock);
COMMENT ON VIEW ration.active_overrides IS 'One row per override that has not ended.';
COMMENT ON COLUMN ration.active_overrides.subject IS 'As in ration.usage.';
COMMENT ON COLUMN ration.active_overrides.max IS 'In the unit, before grants; dollars for usd. Null is unlimited.';
COMMENT ON COLUMN ration.active_overrides.until IS 'Null if it lasts until it is cleared.';

CREATE VIEW ration.active_pauses AS
SELECT nullif(user_id, '') AS user_id, labels, paused_at, actor FROM ration.pauses;
COMMENT ON VIEW ration.active_pauses IS 'One row per pause in force.';
COMMENT ON COLUMN ration.active_pauses.user_id IS 'Null for every user.';
COMMENT ON COLUMN ration.active_pauses.labels IS 'A call is paused if it has all of these.';
