-- The @count latest actions below (@at, @action_id), in the columns of list_operator_events.sql.
SELECT at, '00000000-0000-0000-0000-000000000000'::uuid, id, kind, actor, detail, scope, true, false
FROM ration.actions
WHERE (at, id) < (@at::timestamptz, @action_id::bigint)
ORDER BY at DESC, id DESC
LIMIT @count;
