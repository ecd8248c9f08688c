-- Replicas record that they can commit, so that an outage of Postgres can be measured afterwards.

CREATE TABLE ration.heartbeat (
    written_at   timestamptz NOT NULL DEFAULT now(),
    outage_start timestamptz,
    outage_end   timestamptz,
    grace_period interval    NOT NULL DEFAULT '5 seconds',
    only_row     boolean     PRIMARY KEY DEFAULT true CONSTRAINT heartbeat_has_one_row CHECK (only_row)
);
COMMENT ON TABLE ration.heartbeat IS 'Internal: when a replica last committed, and the latest outage. Real time, whatever ration.clock says.';
COMMENT ON COLUMN ration.heartbeat.grace_period IS 'How long reservations stay open after an outage, so that their holders can renew them.';
INSERT INTO ration.heartbeat DEFAULT VALUES;
