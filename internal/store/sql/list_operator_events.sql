-- The @count latest operators' events below (@at, @id, @step) that may have @value for @label. It examines
-- @max_scanned events, and returns the last of those even if it is not selected. An event with step 0
-- names a counter, and has its arguments in labels. Any other changes a call.
SELECT at, id, step::bigint, kind, actor,
       jsonb_strip_nulls(CASE step
           WHEN 0 THEN labels::jsonb || jsonb_build_object('id', request_id)
           ELSE jsonb_build_object('id', request_id, 'tokens', tokens, 'cost_usd', ration.dollars(cost_nanousd))
       END) || coalesce(metadata::jsonb, '{}'),
       CASE WHEN step > 0 THEN coalesce(first_labels, '{}')::jsonb || jsonb_build_object('user', user_id) END,
       is_selected, position = @max_scanned
FROM (
    SELECT h.*, first.labels AS first_labels,
           coalesce(CASE
               WHEN @label::text = '' THEN true
               WHEN @label = 'user' THEN h.user_id = @value
               WHEN h.step > 0 THEN first.labels::json ->> @label = @value
               ELSE h.labels::json ->> 'subject' = @value OR strpos(h.labels::json ->> 'subject', @quoted_value) > 0
           END, false) AS is_selected
    FROM (
        SELECT *, row_number() OVER (ORDER BY occurred_at DESC, at DESC, id DESC, step DESC ROWS UNBOUNDED PRECEDING) AS position
        FROM ration.history
        WHERE occurred_at IS NULL AND (kind IN ('grant', 'revoke', 'adjust') OR step > 0 AND user_id IS NOT NULL)
          AND at <= @at::timestamptz AND (at, id, step) < (@at, @id::uuid, @step::bigint)
        ORDER BY occurred_at DESC, at DESC, id DESC, step DESC
        LIMIT @max_scanned
    ) AS h
    LEFT JOIN LATERAL (SELECT labels FROM ration.history WHERE h.step > 0 AND (id, step) = (h.id, 0) OFFSET 0) AS first ON true
) AS h
WHERE is_selected OR position = @max_scanned
ORDER BY at DESC, id DESC, step DESC
LIMIT @count;
