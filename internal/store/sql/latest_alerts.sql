-- Takes the latest alert of each limit, then the second latest, and so on up to $1 in all.
SELECT at, name, subject, unit, threshold, used, max
FROM (
    SELECT a.*, l.name, l.unit
    FROM ration.limits AS l,
    LATERAL (SELECT * FROM ration.alerts WHERE limit_id = l.id ORDER BY at DESC, threshold DESC, subject LIMIT $1) AS a
    ORDER BY row_number() OVER (PARTITION BY l.id ORDER BY a.at DESC, a.threshold DESC, a.subject), a.at DESC, l.name
    LIMIT $1
) AS alerts
ORDER BY at DESC, threshold DESC, name, subject;
