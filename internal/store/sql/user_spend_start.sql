-- The earliest time from $2 on after which user $1 has at most $4 rows up to $3, but
-- never later than the last hour that has any; and whether that leaves rows out. If $2 is
-- before 1970, the user's first hour replaces it.
WITH hours AS (
    SELECT s.hour
    FROM (SELECT hour FROM ration.total_spend_by_hour WHERE hour >= $2 AND hour < $3 ORDER BY hour DESC) AS h,
    LATERAL (SELECT hour FROM ration.user_spend_by_hour AS s WHERE (s.day, s.user_id, s.hour) = ((h.hour AT TIME ZONE 'UTC')::date, $1, h.hour) OFFSET 0) AS s
    ORDER BY h.hour DESC
    LIMIT $4::integer + 1
)
SELECT CASE WHEN count(*) > $4 THEN least(min(hour) + interval '1 hour', max(hour))
            WHEN $2 < 'epoch' THEN coalesce(min(hour), $3)
            ELSE $2 END,
       count(*) > $4
FROM hours;
