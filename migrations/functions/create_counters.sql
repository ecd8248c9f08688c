-- Inserts an empty row for each counter that has may_create set and no row.
CREATE FUNCTION ration.create_counters(
    limit_ids integer[], periods timestamptz[], subjects text[], maxes bigint[], accounts text[], may_create boolean[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ration.counters (limit_id, period, subject, max, account)
    SELECT k.limit_id, k.period, k.subject, coalesce(k.max, 0), k.account
    FROM (
        SELECT unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject,
               unnest(maxes) AS max, unnest(accounts) AS account, unnest(may_create) AS may_create
    ) AS k
    -- ON CONFLICT alone would wait for a transaction that is updating an existing row.
    WHERE k.may_create AND NOT EXISTS (
        SELECT FROM ration.counters AS stored
        WHERE ration.has_counter_key(stored.limit_id, stored.period, stored.subject, k.limit_id, k.period, k.subject)
        ORDER BY ration.locator(stored.limit_id, stored.period, stored.subject) DESC LIMIT 1 OFFSET 0
    )
    ON CONFLICT DO NOTHING;
END $$;
