-- Stores the changes to credits for write_batch, and returns whether their preconditions held.
CREATE FUNCTION ration.write_credits(writes ration.credit_writes, stored_at timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    changed_count integer;
BEGIN
    IF writes.id IS NOT NULL THEN
        INSERT INTO ration.credit_balances (limit_id, subject, granted_at, id, amount, until, ends_at)
        SELECT *, coalesce(d.until, 'infinity') FROM (
            SELECT unnest(writes.limit_id), unnest(writes.subject), unnest(writes.granted_at),
                   unnest(writes.id) AS id, unnest(writes.amount), unnest(writes.until) AS until
        ) AS d
        WHERE d.id IS NOT NULL;
    END IF;

    UPDATE ration.credit_balances AS c
    SET allocated  = c.allocated + d.delta,
        revoked_at = coalesce(c.revoked_at, CASE WHEN d.is_revoked THEN stored_at END),
        ends_at    = CASE WHEN d.is_revoked OR c.revoked_at IS NOT NULL OR c.allocated + d.delta = c.amount
                          THEN least(c.ends_at, greatest(stored_at, c.granted_at))
                          ELSE coalesce(c.until, 'infinity') END
    FROM (
        SELECT unnest(writes.limit_id) AS limit_id, unnest(writes.subject) AS subject, unnest(writes.granted_at) AS granted_at,
               unnest(writes.allocated_delta) AS delta, unnest(writes.is_revoked) AS is_revoked
    ) AS d
    WHERE (c.limit_id, c.subject, c.granted_at) = (d.limit_id, d.subject, d.granted_at)
      -- Precondition: a credit that is spent still has that balance, and has not been revoked.
      AND (d.delta <= 0 OR c.allocated + d.delta <= c.amount AND c.revoked_at IS NULL);
    GET DIAGNOSTICS changed_count = ROW_COUNT;

    IF writes.is_unpredictable IS NOT NULL THEN
        UPDATE ration.settings SET overrides_revision = greatest(overrides_revision + 1, extract(epoch FROM stored_at) * 1000000);
    END IF;
    RETURN changed_count = cardinality(writes.limit_id);
END $$;
