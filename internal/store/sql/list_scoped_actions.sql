-- As list_actions.sql, for those in which @label has @value. OFFSET keeps the planner from
-- reading all actions in the order of time instead.
SELECT at, '00000000-0000-0000-0000-000000000000'::uuid, id, kind, actor, detail, scope, true, false
FROM (
    SELECT * FROM ration.actions WHERE scope @> jsonb_build_object(@label::text, @value::text)
    UNION ALL
    SELECT * FROM ration.actions WHERE @is_account::boolean AND kind = 'account' AND detail ->> 'account' = @value
    OFFSET 0
) AS actions
WHERE (at, id) < (@at::timestamptz, @action_id::bigint)
ORDER BY at DESC, id DESC
LIMIT @count;
