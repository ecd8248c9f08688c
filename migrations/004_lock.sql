-- How a batch makes its rows, and locks them when it must be careful.

-- Makes empty rows for those of the wanted counters that have none.
CREATE FUNCTION ration.make_counters(
    limit_ids integer[], periods timestamptz[], subjects text[], maxes bigint[], wanted boolean[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ration.counters (limit_id, period, subject, max)
    SELECT k.limit_id, k.period, k.subject, coalesce(k.max, 0)
    FROM (
        SELECT unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject,
               unnest(maxes) AS max, unnest(wanted) AS wanted
    ) AS k
    -- ON CONFLICT alone would wait for whoever is updating a row that exists.
    WHERE k.wanted AND NOT EXISTS (
        SELECT FROM ration.counters AS c
        WHERE ration.is_counter(c.limit_id, c.period, c.subject, k.limit_id, k.period, k.subject) OFFSET 0
    )
    ON CONFLICT DO NOTHING;
END $$;

-- Locks counters in the order given, making those that are missing. It does not
-- wait for the first `skippable` of them, and returns the positions of any it skipped.
CREATE FUNCTION ration.lock_counters(
    limit_ids integer[], periods timestamptz[], subjects text[], skippable integer
) RETURNS SETOF integer LANGUAGE plpgsql AS $$
BEGIN
    -- A replica that freezes while it holds these locks would stop all the others.
    -- On Citus, naming a table takes the settings to the worker that has the rows.
    PERFORM set_config('idle_in_transaction_session_timeout', '2s', true), set_config('lock_timeout', '50ms', true),
            ration.commit_durably()
    FROM ration.settings;

    PERFORM ration.make_counters(limit_ids, periods, subjects, NULL, array_fill(true, ARRAY[coalesce(cardinality(limit_ids), 0)]));

    RETURN QUERY
    SELECT k.n
    FROM (
        SELECT generate_series(1, cardinality(limit_ids)) AS n,
               unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject
    ) AS k
    WHERE NOT CASE WHEN k.n <= skippable THEN EXISTS (
        SELECT FROM ration.counters AS c
        WHERE ration.is_counter(c.limit_id, c.period, c.subject, k.limit_id, k.period, k.subject) FOR NO KEY UPDATE SKIP LOCKED
    ) ELSE EXISTS (
        SELECT FROM ration.counters AS c
        WHERE ration.is_counter(c.limit_id, c.period, c.subject, k.limit_id, k.period, k.subject) FOR NO KEY UPDATE
    ) END;
END $$;

CREATE FUNCTION ration.drop_counters(limit_ids integer[], periods timestamptz[], subjects text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM ration.counters AS c
    USING (SELECT unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject) AS k
    WHERE ration.is_counter(c.limit_id, c.period, c.subject, k.limit_id, k.period, k.subject) AND c.revision = 0;
END $$;
