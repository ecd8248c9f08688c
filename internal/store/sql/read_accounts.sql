-- Returns the accounts whose ids are in $1, each with the accounts' revision and the latest update
-- of the time zone data. If there is none, it returns one row with an empty id.
SELECT coalesce(a.id, ''), coalesce(a.plan, ''), coalesce(a.seats, 0), coalesce(a.billing_anchor, ''), coalesce(a.timezone, ''),
       a.maximums, a.is_removed IS FALSE, a.schedule, coalesce(a.updated_at, 'epoch'),
       s.accounts_revision, (SELECT max(id) FROM ration.time_zone_updates)
FROM ration.settings AS s
LEFT JOIN (
    -- OFFSET 0 keeps an index lookup in a plan that was made while the table was empty.
    SELECT r.* FROM unnest($1::text[]) AS requested (id),
    LATERAL (SELECT * FROM ration.account_records AS r WHERE r.id = requested.id COLLATE "C" OFFSET 0) AS r
) AS a ON true
