-- The first event of reservation $1, and its $2 - 1 latest. The metadata of a first event is the caller's.
SELECT at, CASE kind WHEN 'release' THEN 'expire' ELSE kind END, actor,
       coalesce(CASE WHEN step > 0 THEN metadata::json ->> 'reason' END, ''), coalesce(tokens, 0), coalesce(cost_nanousd, 0)
FROM (
    SELECT * FROM ration.history WHERE (id, step) = ($1, 0)
    UNION ALL
    (SELECT * FROM ration.history WHERE id = $1 AND step > 0 ORDER BY step DESC LIMIT $2::integer - 1)
) AS events
ORDER BY step;
