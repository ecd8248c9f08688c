-- The documented views of the history.
--
-- An index cannot serve a condition on a column that is a CASE or a coalesce of others. Such a column
-- gets one branch of a UNION ALL for each case. The filter is_in_branch is outside the UNION, because
-- Postgres joins by index only to branches that have no WHERE.

-- Postgres cannot skip through an index before version 18, so this looks up each next day.
-- In a query across schemas, Citus can run a recursive CTE only inside a materialized one.
CREATE VIEW ration.history_days AS
WITH stored_days AS MATERIALIZED (
    WITH RECURSIVE days (day) AS (
        SELECT min((coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date) FROM ration.history WHERE step = 0
        UNION ALL
        SELECT (
            SELECT min((coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date) FROM ration.history
            WHERE step = 0 AND (coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date > days.day
        )
        FROM days WHERE days.day IS NOT NULL
    )
    SELECT day FROM days
)
-- This drops the final null in a way that the planner estimates at 1,010 distinct rows. At the CTE's own
-- estimate of 101 it would visit every day even for a query that names no user, and so read the whole index.
SELECT DISTINCT unnest(array_remove(ARRAY[day], NULL)) AS day FROM stored_days;
COMMENT ON VIEW ration.history_days IS 'Internal: each UTC day that is in the index history_day_user.';

CREATE OR REPLACE VIEW ration.ledger AS
SELECT first.id AS reservation_id,
       first.request_id,
       first.user_id,
       CASE WHEN last.details IS NULL OR last.expires_at IS NOT NULL THEN coalesce(first.labels, '{}')::jsonb
            ELSE coalesce(first.labels, '{}')::jsonb || jsonb_strip_nulls(jsonb_build_object(
                'model', coalesce(last.details::jsonb ->> 'm', (first.labels::jsonb ->> 'model') || (last.details::jsonb ->> 's')),
                'service_tier', last.details::jsonb -> 't'
            )) END AS labels,
       first.actor AS caller,
       CASE WHEN last.expires_at IS NOT NULL THEN 'open'
            WHEN last.kind IN ('expire', 'release') THEN 'expired'
            WHEN last.kind IN ('refund', 'void') THEN 'refunded'
            ELSE 'settled' END AS state,
       (SELECT coalesce(h.tokens, 0) FROM ration.history AS h
        WHERE h.id = first.id AND h.expires_at IS NOT NULL ORDER BY h.step DESC LIMIT 1) AS estimated_tokens,
       charge.tokens, charge.input_tokens, charge.output_tokens, charge.cache_read_tokens, charge.cache_write_tokens,
       charge.cost_usd,
       charge.estimated,
       first.created_at,
       CASE WHEN last.expires_at IS NULL THEN last.at END AS closed_at,
       last.expires_at,
       first.parent_id,
       (last.kind IN ('settle', 'record', 'expire', 'correct') AND first.parent_id IS NULL)::integer AS requests,
       charge.unpriced,
       (coalesce(first.occurred_at, first.at) AT TIME ZONE 'UTC')::date AS created_day,
       first.labels::jsonb ->> 'model' AS requested_model,
       charge.token_details, charge.item_counts, charge.additional_models, charge.provider_cost_usd,
       coalesce(first.metadata, '{}')::jsonb AS metadata,
       last.kind IN ('correct', 'void') AS corrected
FROM (
    SELECT *, at AS created_at, occurred_at IS NULL AS is_in_branch FROM ration.history
    UNION ALL
    SELECT *, occurred_at, occurred_at IS NOT NULL FROM ration.history
) AS first
-- This join removes no row. It supplies the first column of history_day_user to a query that names a user.
JOIN ration.history_days AS d ON d.day = (coalesce(first.occurred_at, first.at) AT TIME ZONE 'UTC')::date
CROSS JOIN LATERAL (SELECT * FROM ration.history AS h WHERE h.id = first.id ORDER BY h.step DESC LIMIT 1) AS last
LEFT JOIN LATERAL (
    SELECT coalesce(last.tokens, 0) AS tokens,
           coalesce(last.input_tokens, 0) AS input_tokens,
           coalesce(last.output_tokens, 0) AS output_tokens,
           coalesce(last.cache_read_tokens, 0) AS cache_read_tokens,
           coalesce(last.cache_write_tokens, 0) AS cache_write_tokens,
           ration.dollars(coalesce(last.cost_nanousd, 0)) AS cost_usd,
           coalesce(last.estimated, false) AS estimated,
           coalesce(last.unpriced, false) AS unpriced,
           coalesce(last.details::jsonb -> 'd', '{}') AS token_details,
           coalesce(last.details::jsonb -> 'i', '{}') AS item_counts,
           coalesce(last.details::jsonb -> 'a', '[]') AS additional_models,
           ration.dollars((last.details::jsonb ->> 'p')::bigint) AS provider_cost_usd
    WHERE last.expires_at IS NULL
) AS charge ON true
WHERE first.is_in_branch AND first.step = 0 AND first.kind IN ('reserve', 'record');
COMMENT ON COLUMN ration.ledger.created_day IS 'The UTC day of created_at.';
COMMENT ON COLUMN ration.ledger.unpriced IS 'A model or an item had no price, so cost_usd omits it; null while open.';
COMMENT ON COLUMN ration.ledger.labels IS 'The call''s labels, with the model and service_tier that served it.';
COMMENT ON COLUMN ration.ledger.corrected IS 'An operator has replaced or voided the charge. ration.events has the earlier ones.';
COMMENT ON COLUMN ration.ledger.requested_model IS 'The label model, as the call sent it.';
COMMENT ON COLUMN ration.ledger.additional_models IS 'The further models that the response billed. The token columns include them.';

CREATE VIEW ration.open_reservations AS
SELECT reservation_id, request_id, parent_id, user_id, labels, caller, estimated_tokens, created_at, created_day, expires_at
FROM ration.ledger
WHERE state = 'open'
  AND created_at >= (SELECT min(created_at) FROM ration.expiry_queue)
  AND created_day = ANY (ARRAY(
      SELECT day FROM ration.history_days WHERE day >= (SELECT (min(created_at) AT TIME ZONE 'UTC')::date FROM ration.expiry_queue)
  ));
COMMENT ON VIEW ration.open_reservations IS 'The open rows of ration.ledger, found without reading the days before the oldest.';

CREATE VIEW ration.history_details AS
SELECT *, CASE WHEN allocations IS NOT NULL THEN (
    SELECT jsonb_agg(jsonb_build_object(
        'limit', l.name, 'subject', a ->> 2, 'window_start', timestamptz 'epoch' + nullif(a ->> 1, '0')::bigint * interval '1 microsecond',
        'source', CASE a ->> 3 WHEN '1' THEN 'overage' ELSE 'credit' END,
        'credit', (
            SELECT c.id FROM ration.credit_balances AS c
            WHERE (c.limit_id, c.subject, c.granted_at) = (l.id, a ->> 2, timestamptz 'epoch' + (a ->> 3)::bigint * interval '1 microsecond')
        ),
        'amount', CASE l.unit WHEN 'usd' THEN ration.dollars((a ->> 4)::bigint) ELSE (a ->> 4)::bigint END
    ) ORDER BY position)
    FROM jsonb_array_elements(allocations::jsonb) WITH ORDINALITY AS elements (a, position)
    JOIN ration.limits AS l ON l.id = (a ->> 0)::integer
) END AS named_allocations
FROM ration.history;
COMMENT ON VIEW ration.history_details IS 'Internal: the history, with the names and units of its allocations.';

CREATE OR REPLACE VIEW ration.events AS
SELECT at, CASE kind WHEN 'release' THEN 'expire' ELSE kind END AS kind, actor, reservation_id, detail
FROM (
    SELECT at, kind, actor, id AS reservation_id,
           jsonb_strip_nulls(jsonb_build_object(
               'step', step, 'user', user_id, 'request_id', request_id, 'labels', labels::jsonb, 'parent_id', parent_id,
               'occurred_at', occurred_at, 'expires_at', expires_at, 'released', nullif(kind = 'release', false),
               'tokens', tokens, 'input_tokens', input_tokens, 'output_tokens', output_tokens,
               'cache_read_tokens', cache_read_tokens, 'cache_write_tokens', cache_write_tokens,
               'cost_usd', ration.dollars(cost_nanousd), 'estimated', estimated, 'unpriced', unpriced,
               'model', coalesce(details::jsonb ->> 'm', (
                   SELECT (first.labels::jsonb ->> 'model') || (event.details::jsonb ->> 's') FROM ration.history AS first
                   WHERE event.details IS NOT NULL AND (first.id, first.step) = (event.id, 0)
               )),
               'service_tier', details::jsonb -> 't', 'token_details', details::jsonb -> 'd', 'item_counts', details::jsonb -> 'i',
               'additional_models', details::jsonb -> 'a', 'provider_cost_usd', ration.dollars((details::jsonb ->> 'p')::bigint),
               'metadata', CASE WHEN step = 0 THEN metadata::jsonb END, 'reason', CASE WHEN step > 0 THEN metadata::jsonb -> 'reason' END,
               'allocations', named_allocations
           )) AS detail,
           kind NOT IN ('grant', 'revoke', 'adjust') AS is_in_branch
    FROM ration.history_details AS event
    UNION ALL
    SELECT at, kind, actor, NULL, jsonb_strip_nulls(
               labels::jsonb || jsonb_build_object('id', request_id, 'reason', metadata::jsonb -> 'reason', 'allocations', named_allocations)),
           kind IN ('grant', 'revoke', 'adjust') AND occurred_at IS NULL
    FROM ration.history_details
    UNION ALL
    SELECT at, kind, actor, NULL, detail, true FROM ration.actions
) AS events
WHERE is_in_branch;
COMMENT ON COLUMN ration.events.kind IS
    'reserve, repeat, abandon, extend, settle, refund, expire, record, correct, void; '
    'or policy, account, override, grant, revoke, adjust, pause, resume, prune, repair, timezones.';

-- Without statistics, the planner expects hundreds of rows in ration.clock.
ANALYZE ration.settings;
