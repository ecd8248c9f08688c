-- Stores accounts with the revision $1 at the time $2, and an event by the actor $3 for each. The
-- other parameters are parallel arrays, in which empty JSON text stands for null.
WITH events AS (
    INSERT INTO ration.actions (at, id, kind, actor, detail)
    SELECT $2, (SELECT coalesce(max(id), 0) FROM ration.actions WHERE at = $2) + position, 'account', $3, detail::jsonb
    FROM unnest($12::text[]) WITH ORDINALITY AS details (detail, position)
)
INSERT INTO ration.account_records (revision, updated_at, id, plan, seats, billing_anchor, timezone, is_removed, maximums, schedule)
SELECT $1, $2, unnest($4::text[]), unnest($5::text[]), unnest($6::bigint[]), unnest($7::text[]), unnest($8::text[]),
       unnest($9::boolean[]), nullif(unnest($10::text[]), '')::jsonb, nullif(unnest($11::text[]), '')::json
ON CONFLICT (id) DO UPDATE
SET revision = excluded.revision, updated_at = excluded.updated_at, plan = excluded.plan, seats = excluded.seats,
    billing_anchor = excluded.billing_anchor, timezone = excluded.timezone, is_removed = excluded.is_removed,
    maximums = excluded.maximums, schedule = excluded.schedule
