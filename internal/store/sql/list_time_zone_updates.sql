-- Returns every update of the time zone data, with the supplied files of the zones in $1.
SELECT u.version, u.built_in, u.effective_at, u.last_limit_id,
       (SELECT json_object_agg(r.name, encode(r.tzif, 'base64'))
        FROM ration.time_zone_rules AS r
        WHERE r.update_id = u.id AND r.name = ANY ($1))
FROM ration.time_zone_updates AS u
ORDER BY u.id
