-- Stores one decision if its preconditions hold, and returns its time and the amounts of its
-- counters. If it raises an error or returns a failure, it has stored nothing. The file of
-- each argument's type describes the fields.
CREATE FUNCTION ration.write_batch(
    header   ration.batch_header,
    writes   ration.counter_writes,
    credits  ration.credit_writes,
    events   ration.event_rows,
    charges  ration.charge_deltas,
    required ration.event_refs, -- stored events on which the decision is based
    fired    ration.alert_rows,
    OUT server_id timestamptz, -- null unless the commit is local: see commit_locally
    OUT failure text, OUT stored_at timestamptz, OUT checked_at timestamptz, OUT overrides_revision bigint, OUT accounts_revision bigint,
    -- For each counter that was changed: its position in writes, from 1, and its new values.
    OUT positions integer[], OUT stored_used bigint[], OUT stored_reserved bigint[], OUT stored_revisions bigint[]
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexonlyscan = off
SET enable_hashjoin = off SET enable_mergejoin = off
AS $$
DECLARE
    -- A counter's revision is at least the time of its last write, in microseconds.
    next_revision bigint;
    clock         record;
    -- By position in writes: true for the rows that need no UPDATE, or no other.
    is_done       boolean[] := coalesce(writes.is_unchanged, '{NULL}');
    change_count  integer   := cardinality(writes.limit_id) - cardinality(array_remove(is_done, NULL));
    position      integer;
BEGIN
    -- The rows must not stay locked while a standby is awaited. With the default settings, neither call is needed.
    IF current_setting('synchronous_standby_names') <> '' THEN
        server_id := ration.commit_locally();
    ELSIF current_setting('synchronous_commit') <> 'on' OR current_setting('client_min_messages') = 'error' THEN
        PERFORM ration.commit_durably();
    END IF;

    -- Precondition: the estimated time and the cached rules were right.
    SELECT * INTO clock FROM ration.clock;
    PERFORM ration.check_version();
    overrides_revision := clock.overrides_revision;
    accounts_revision := clock.accounts_revision;
    checked_at := clock.now;
    stored_at := coalesce(header.store_at, checked_at);
    next_revision := extract(epoch FROM stored_at) * 1000000;
    IF header.deadline IS NOT NULL AND (clock.revision <> header.rules_revision OR checked_at < header.decided_at OR checked_at >= header.deadline) THEN
        failure := 'out of date';
        RETURN;
    END IF;

    -- Precondition: the accounts have not changed. After many changes, or a restore, any of them may have.
    IF accounts_revision <> header.accounts_revision THEN
        PERFORM FROM (
            SELECT id FROM ration.account_records WHERE revision > header.accounts_revision ORDER BY revision LIMIT 1000
        ) AS changed
        HAVING accounts_revision < header.accounts_revision OR count(*) = 1000 OR bool_or(changed.id = ANY (header.account_ids));
        IF FOUND THEN
            failure := 'stale accounts';
            RETURN;
        END IF;
    END IF;

    -- Precondition: each assumed override and wallet is the stored one.
    -- That needs a lookup only if the revision has changed since the replica last saw the counter.
    IF overrides_revision <> ANY (writes.override_revision) THEN
        PERFORM FROM (
            SELECT unnest(writes.limit_id) AS limit_id, unnest(writes.subject) AS subject, unnest(writes.override_max) AS max,
                   unnest(writes.override_until) AS until, unnest(writes.override_revision) AS revision, unnest(writes.period) AS period,
                   unnest(writes.wallet_checksum) AS wallet_checksum
        ) AS assumed
        LEFT JOIN LATERAL (
            SELECT * FROM ration.overrides AS o WHERE (o.limit_id, o.subject) = (assumed.limit_id, assumed.subject) OFFSET 0
        ) AS o ON true
        WHERE assumed.revision <> overrides_revision AND ((assumed.max, assumed.until) IS DISTINCT FROM (o.max, o.until) OR assumed.wallet_checksum IS DISTINCT FROM (
            SELECT bit_xor(CASE WHEN c.revoked_at IS NULL THEN source + c.amount - c.allocated ELSE -source END)
            FROM ration.credit_balances AS c, LATERAL (SELECT (extract(epoch FROM c.granted_at) * 1000000)::bigint AS source) AS s
            WHERE (c.limit_id, c.subject) = (assumed.limit_id, assumed.subject) AND c.ends_at >= assumed.period
        ));
        IF FOUND THEN
            failure := 'conflict';
            RETURN;
        END IF;
    END IF;

    -- Precondition: each cached row that the batch only reports is the stored one.
    IF writes.is_unchanged IS NOT NULL THEN
        PERFORM FROM (
            SELECT unnest(writes.limit_id) AS limit_id, unnest(writes.period) AS period, unnest(writes.subject) AS subject,
                   unnest(writes.revision) AS revision, unnest(writes.is_unchanged) AS is_unchanged
        ) AS d
        WHERE CASE WHEN d.is_unchanged THEN d.revision IS DISTINCT FROM (
            SELECT stored.revision FROM ration.counters AS stored
            WHERE ration.has_counter_key(stored.limit_id, stored.period, stored.subject, d.limit_id, d.period, d.subject)
            ORDER BY ration.locator(stored.limit_id, stored.period, stored.subject) DESC LIMIT 1
        ) END;
        IF FOUND THEN
            failure := 'conflict';
            RETURN;
        END IF;
    END IF;

    -- Precondition: the reservations that were assumed to be new do not exist. The history's
    -- primary key checks that for those that the batch creates.
    IF header.assumed_new_ids IS NOT NULL THEN
        PERFORM FROM ration.history WHERE id = ANY (header.assumed_new_ids) AND step = 0 LIMIT 1;
        IF FOUND THEN
            RAISE unique_violation USING MESSAGE = 'a call is a duplicate; the batch will be retried';
        END IF;
    END IF;

    -- Precondition: no failover has lost an event on which the decision is based.
    IF required.id IS NOT NULL THEN
        PERFORM FROM (SELECT unnest(required.id) AS id, unnest(required.step) AS step, unnest(required.at) AS at) AS e
        WHERE NOT EXISTS (SELECT FROM ration.history AS h WHERE (h.id, h.step, h.at) = (e.id, e.step, e.at) OFFSET 0);
        IF FOUND THEN
            RAISE unique_violation USING MESSAGE = 'an event is missing from the history; the batch will be retried';
        END IF;
    END IF;

    -- The counters and their credits. If one row fails its preconditions, none is changed.
    IF change_count > 0 THEN BEGIN
        IF writes.may_create IS NOT NULL THEN
            PERFORM ration.create_counters(writes.limit_id, writes.period, writes.subject, writes.max, writes.account, writes.may_create);
        END IF;

        -- If another transaction has just changed a row, the UPDATE waits for it and locks the new
        -- version, but that has another ctid. A second pass then finds it.
        FOR pass IN 1..2 LOOP
            WITH changed AS (
                UPDATE ration.counters AS c
                SET used     = c.used + d.used_delta,
                    reserved = c.reserved + d.reserved_delta,
                    max      = d.max,
                    revision = greatest(c.revision + 1, next_revision),
                    granted  = coalesce(d.granted, c.granted),
                    ends_at  = coalesce(d.ends_at, c.ends_at),
                    timeline = coalesce(d.timeline, c.timeline),
                    account  = coalesce(d.account, c.account),
                    allocations = parsed.allocations,
                    memo     = CASE WHEN d.revision IS NULL THEN c.memo ELSE d.memo END
                FROM (
                    SELECT generate_series(1, cardinality(writes.limit_id)) AS n, unnest(is_done) AS is_done,
                           unnest(writes.limit_id) AS limit_id, unnest(writes.period) AS period, unnest(writes.subject) AS subject,
                           unnest(writes.used_delta) AS used_delta, unnest(writes.reserved_delta) AS reserved_delta,
                           unnest(writes.max) AS max, unnest(writes.granted) AS granted, unnest(writes.ends_at) AS ends_at,
                           unnest(writes.timeline) AS timeline, unnest(writes.memo) AS memo,
                           unnest(writes.allocations) AS allocations, unnest(writes.account) AS account,
                           unnest(writes.floor) AS floor, unnest(writes.ceiling) AS ceiling, unnest(writes.revision) AS revision,
                           unnest(writes.is_read_skipped) AS is_read_skipped
                ) AS d,
                -- Citus refuses this cast in SET, because it is not immutable.
                LATERAL (SELECT d.allocations::bigint[] AS allocations) AS parsed
                WHERE d.is_done IS NULL
                  AND c.ctid = (
                      SELECT stored.ctid FROM ration.counters AS stored
                      WHERE ration.has_counter_key(stored.limit_id, stored.period, stored.subject, d.limit_id, d.period, d.subject)
                      ORDER BY ration.locator(stored.limit_id, stored.period, stored.subject) DESC LIMIT 1
                  )
                  -- Precondition: the row still has capacity for all that the batch admitted.
                  AND c.used + c.reserved <= d.ceiling
                  -- Precondition: if the decision used exact values, the row has not changed. Otherwise it
                  -- has the same allocations, and the last of them covers all that the batch releases.
                  AND (c.revision = d.revision OR d.revision IS NULL AND c.allocations IS NOT DISTINCT FROM parsed.allocations
                                                                     AND (d.floor IS NULL OR c.used + c.reserved >= d.floor))
                  -- Precondition: if the read was skipped, the row has the assumed maximum, grants and memo.
                  AND (d.is_read_skipped IS NULL OR c.max = d.max AND c.granted = coalesce(d.granted, 0)
                                                AND (d.memo IS NULL OR c.memo::text = d.memo::text))
                RETURNING d.n, c.used, c.reserved, c.revision
            )
            SELECT positions || array_agg(n), stored_used || array_agg(used), stored_reserved || array_agg(reserved),
                   stored_revisions || array_agg(revision)
            INTO positions, stored_used, stored_reserved, stored_revisions FROM changed;
            EXIT WHEN cardinality(positions) = change_count;
            IF pass = 2 THEN
                RAISE SQLSTATE 'RA001';
            END IF;
            FOREACH position IN ARRAY coalesce(positions, '{}') LOOP
                is_done[position] := true;
            END LOOP;
        END LOOP;

        IF credits.limit_id IS NOT NULL THEN
            IF NOT ration.write_credits(credits, stored_at) THEN
                RAISE SQLSTATE 'RA001';
            END IF;
        END IF;
    EXCEPTION WHEN SQLSTATE 'RA001' THEN -- This rolls the block back, without an error in the server's log.
        failure := 'conflict';
        RETURN;
    END; END IF;

    -- The history. Its primary key raises unique_violation if another batch has stored one of the events.
    IF events.id IS NOT NULL THEN
        INSERT INTO ration.history (
            at, id, step, kind, actor, user_id, request_id, labels, parent_id, occurred_at, expires_at,
            tokens, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens,
            cost_nanousd, cost_given, estimated, unpriced, terms, forgiven, details, metadata, allocations
        )
        SELECT stored_at, unnest(events.id), unnest(events.step), unnest(events.kind), unnest(events.actor),
               unnest(events.user_id), unnest(events.request_id), unnest(events.labels), unnest(events.parent_id),
               unnest(events.occurred_at), unnest(events.expires_at),
               unnest(events.tokens), unnest(events.input_tokens), unnest(events.output_tokens),
               unnest(events.cache_read_tokens), unnest(events.cache_write_tokens),
               unnest(events.cost_nanousd), unnest(events.cost_given), unnest(events.estimated), unnest(events.unpriced),
               unnest(events.terms), unnest(events.forgiven), unnest(events.details),
               unnest(events.metadata), unnest(events.allocations);
    END IF;

    -- Precondition: a closed reservation was not pruned between the read and its correction, or
    -- its late Settle or Refund, which is at least its third event.
    IF 2 <= ANY (events.step) OR events.kind && '{correct, void}' THEN
        PERFORM FROM (
            SELECT unnest(events.id) AS id, unnest(events.step) AS step, unnest(events.kind) AS kind, unnest(events.expires_at) AS expires_at
        ) AS e
        WHERE CASE WHEN e.step >= 2 AND e.expires_at IS NULL OR e.kind IN ('correct', 'void') THEN NOT ration.lock_reservation(e.id) END;
        IF FOUND THEN
            RAISE unique_violation USING MESSAGE = 'a reservation was pruned; the batch will be retried';
        END IF;
    END IF;

    -- The expiry queue gets one row for the reservations that expire in each 500 ms.
    IF events.expires_at IS NOT NULL THEN
        INSERT INTO ration.expiry_queue (at, ids, created_at)
        SELECT max(e.expires_at), array_agg(e.id),
               min(CASE e.step WHEN 0 THEN stored_at ELSE (SELECT h.at FROM ration.history AS h WHERE h.id = e.id AND h.step = 0) END)
        FROM (SELECT unnest(events.id) AS id, unnest(events.step) AS step, unnest(events.expires_at) AS expires_at) AS e
        WHERE e.expires_at IS NOT NULL
        GROUP BY date_bin('500 ms', e.expires_at, header.decided_at);
    END IF;

    -- The rollup queue gets one row for the batch.
    IF charges.user_id IS NOT NULL THEN
        INSERT INTO ration.rollup_queue VALUES (DEFAULT, DEFAULT, charges.*);
    END IF;

    -- The alerts. One that has already fired is ignored.
    IF fired.limit_id IS NOT NULL THEN
        INSERT INTO ration.alerts (at, limit_id, subject, window_start, threshold, used, max, shadow)
        SELECT stored_at, unnest(fired.limit_id), unnest(fired.subject), unnest(fired.window_start), unnest(fired.threshold),
               unnest(fired.used), unnest(fired.max), unnest(fired.shadow)
        ON CONFLICT DO NOTHING;
    END IF;
END $$;
