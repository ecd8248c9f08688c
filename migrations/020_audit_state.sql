-- The state that `ration audit`, its repairs and `serve --retention` keep.

CREATE TABLE ration.audit_state (
    repair_count          bigint  NOT NULL DEFAULT 0,
    first_use_stale_until timestamptz,
    only_row              boolean PRIMARY KEY DEFAULT true CONSTRAINT audit_state_has_one_row CHECK (only_row)
);
COMMENT ON TABLE ration.audit_state IS 'Internal: the one row that audit reads before the counters.';
COMMENT ON COLUMN ration.audit_state.repair_count IS
    'Raised by each repair of a counter. A repair commits only if no other has since its audit began.';
COMMENT ON COLUMN ration.audit_state.first_use_stale_until IS
    'When this table was added to a schema in use. A first-use window that had ended by then may lack later settlements, so audit skips it.';

INSERT INTO ration.audit_state (first_use_stale_until)
SELECT CASE WHEN EXISTS (SELECT FROM ration.limits) THEN now END FROM ration.clock;

ALTER TABLE ration.pruned ADD COLUMN completed_before timestamptz, ADD COLUMN claimed_until timestamptz;
COMMENT ON COLUMN ration.pruned.completed_before IS 'The cutoff of the latest prune that `serve --retention` completed.';
COMMENT ON COLUMN ration.pruned.claimed_until IS 'Until when the other replicas leave the current prune to one. Real time, whatever ration.clock says.';
