-- What keeps audit true once history has been pruned, and while it is.

CREATE TABLE ration.pruned (
    before   timestamptz,
    only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT pruned_has_one_row CHECK (only_row)
);
COMMENT ON TABLE ration.pruned IS 'Internal: how far prune has gone. Locking its row keeps prune and new readers apart.';
INSERT INTO ration.pruned DEFAULT VALUES;

CREATE TABLE ration.carried (
    period   timestamptz      NOT NULL,
    slot     timestamptz      NOT NULL,
    used     bigint           NOT NULL,
    granted  bigint           NOT NULL,
    limit_id integer          NOT NULL,
    subject  text COLLATE "C" NOT NULL,
    ends_at  timestamptz,
    PRIMARY KEY (limit_id, period, subject, slot)
) WITH (fillfactor = 80);
COMMENT ON TABLE ration.carried IS 'Internal: what the pruned history had added to the counters that outlive it.';
COMMENT ON COLUMN ration.carried.slot IS 'When the amounts lapse from a rolling or first-use window; 1970 for the others.';
COMMENT ON COLUMN ration.carried.ends_at IS 'When the row stops mattering; null for a lifetime counter.';

-- Leases, because a lock would take a long transaction or a session.
CREATE TABLE ration.readers (
    id    uuid        PRIMARY KEY,
    until timestamptz NOT NULL
);
COMMENT ON TABLE ration.readers IS 'Internal: the audits, exports and simulations under way. Prune waits for them.';
COMMENT ON COLUMN ration.readers.until IS 'Real time, whatever ration.clock says.';
