-- Returns the number of accounts, and their numbers by plan and by the limit of a maximum.
SELECT coalesce(sum(count), 0)::bigint,
       json_object_agg(plan, count) FILTER (WHERE plan <> ''),
       (SELECT json_object_agg(name, count) FROM (
           SELECT name, count(*) FROM ration.account_records, jsonb_object_keys(maximums) AS name WHERE maximums IS NOT NULL GROUP BY name
       ) AS by_limit)
FROM (SELECT plan, count(*) FROM ration.account_records WHERE NOT is_removed GROUP BY plan) AS by_plan
