-- What operators set: the policy, overrides and pauses.

CREATE TABLE ration.settings (
    revision           bigint      NOT NULL DEFAULT 0,
    overrides_revision bigint      NOT NULL DEFAULT 0,
    served             boolean     NOT NULL DEFAULT false,
    clock_offset       interval    NOT NULL DEFAULT '0',
    clock_stopped_at   timestamptz,
    only_row           boolean     PRIMARY KEY DEFAULT true CONSTRAINT settings_has_one_row CHECK (only_row)
);
COMMENT ON TABLE ration.settings IS 'Internal: the one row that every batch reads.';
COMMENT ON COLUMN ration.settings.revision IS 'Raised by each change to the policy or the pauses, so that replicas reload them.';
COMMENT ON COLUMN ration.settings.overrides_revision IS 'Raised by each change to an override, so that replicas check those that they remember.';
COMMENT ON COLUMN ration.settings.served IS '`ration serve` has used this schema, so `ration dev` will not.';
COMMENT ON COLUMN ration.settings.clock_offset IS 'Set by `ration dev --clock`.';
COMMENT ON COLUMN ration.settings.clock_stopped_at IS 'Set by tests, to hold time still.';
INSERT INTO ration.settings DEFAULT VALUES;

-- Not now(), which is stale by the time spent waiting for locks.
CREATE VIEW ration.clock AS
SELECT coalesce(clock_stopped_at, clock_timestamp() + clock_offset) AS now, revision, overrides_revision
FROM ration.settings;
COMMENT ON VIEW ration.clock IS 'The time by which every replica decides.';

CREATE TABLE ration.policies (
    version    integer     PRIMARY KEY,
    applied_at timestamptz NOT NULL,
    actor      text        NOT NULL,
    source     text        NOT NULL
);
COMMENT ON TABLE ration.policies IS 'Every policy that was applied. The highest version is in force.';

CREATE TABLE ration.limits (
    id        integer  PRIMARY KEY,
    name      text     NOT NULL UNIQUE,
    per       text[]   NOT NULL,
    unit      text     NOT NULL,
    "window"  text     NOT NULL,
    length    interval,
    timezone  text     NOT NULL,
    reset_day integer  NOT NULL
);
COMMENT ON TABLE ration.limits IS 'Internal: what cannot change under a limit''s name, for every limit there has been.';

CREATE TABLE ration.overrides (
    limit_id integer          NOT NULL,
    subject  text COLLATE "C" NOT NULL,
    max      bigint           NOT NULL,
    until    timestamptz,
    PRIMARY KEY (limit_id, subject)
);
COMMENT ON TABLE ration.overrides IS 'Internal: maximums that beat the plan''s, one per limit and subject.';

CREATE TABLE ration.pauses (
    user_id   text        NOT NULL,
    labels    jsonb       NOT NULL,
    paused_at timestamptz NOT NULL,
    actor     text        NOT NULL
);
COMMENT ON TABLE ration.pauses IS 'The pauses in force. An empty user_id and no labels is everything.';

CREATE TABLE ration.actions (
    at     timestamptz NOT NULL,
    kind   text        NOT NULL,
    actor  text        NOT NULL,
    detail jsonb       NOT NULL
);
COMMENT ON TABLE ration.actions IS 'Internal: the operators'' changes that touch no counter. Read them in ration.events.';
