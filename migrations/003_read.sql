-- What a batch reads. Its statements are functions, because a function keeps its plans
-- without prepared statements, and so is as fast through PgBouncer as without.
--
-- Arguments are parallel arrays; a short or null one is padded with nulls.

CREATE FUNCTION ration.read_history(ids uuid[]) RETURNS SETOF ration.history
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- The first step says whose it is. Three more reach back past an expiry and
    -- its correction to the last extension.
    RETURN QUERY
    SELECT steps.*
    FROM (SELECT unnest(ids) AS id) AS wanted,
    LATERAL (
        (SELECT * FROM ration.history AS h WHERE h.id = wanted.id AND h.step = 0)
        UNION ALL
        (SELECT * FROM ration.history AS h WHERE h.id = wanted.id AND h.step > 0 ORDER BY h.step DESC LIMIT 3)
    ) AS steps;
END $$;

-- Whether a row has a key. ANY and DISTINCT leave the planner one plan only: look each
-- key up by its locator, in the order given.
CREATE FUNCTION ration.is_counter(
    row_limit integer, row_period timestamptz, row_subject text, limit_id integer, period timestamptz, subject text
) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN ration.locator(row_limit, row_period, row_subject) = ANY (ARRAY[ration.locator(limit_id, period, subject)])
   AND (row_limit, row_period, row_subject) IS NOT DISTINCT FROM (limit_id, period, subject);

-- The first row is the clock, and the revisions of the overrides and of the rules. Each
-- other row is the nth counter asked for, if it or an override of it exists.
CREATE FUNCTION ration.read_counters(
    limit_ids integer[], periods timestamptz[], subjects text[]
) RETURNS TABLE (
    now timestamptz, overrides_revision bigint,
    n integer, revision bigint, used bigint, reserved bigint, max bigint, granted bigint,
    timeline bytea, memo json, override_max bigint, override_until timestamptz
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT clock.now, clock.overrides_revision, clock.revision INTO now, overrides_revision, revision FROM ration.clock;
    RETURN NEXT;

    RETURN QUERY
    SELECT NULL::timestamptz, NULL::bigint, k.n, c.revision, c.used, c.reserved, c.max, nullif(c.granted, 0),
           c.timeline, c.memo, o.max, o.until
    FROM (
        SELECT generate_series(1, cardinality(limit_ids)) AS n,
               unnest(limit_ids) AS limit_id, unnest(periods) AS period, unnest(subjects) AS subject
    ) AS k
    LEFT JOIN LATERAL (
        SELECT * FROM ration.counters AS c
        WHERE ration.is_counter(c.limit_id, c.period, c.subject, k.limit_id, k.period, k.subject) OFFSET 0
    ) AS c ON true
    LEFT JOIN LATERAL (
        SELECT * FROM ration.overrides AS o
        WHERE (o.limit_id, o.subject) = (k.limit_id, k.subject) AND overrides_revision > 0 OFFSET 0
    ) AS o ON true
    WHERE c.revision IS NOT NULL OR o.max IS NOT NULL;
END $$;
