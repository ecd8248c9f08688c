-- The releases of the IANA Time Zone Database by which calendar windows are computed.

CREATE TABLE ration.time_zone_updates (
    id            integer     PRIMARY KEY,
    version       text        NOT NULL,
    built_in      boolean     NOT NULL,
    effective_at  timestamptz NOT NULL,
    last_limit_id integer     NOT NULL
);
COMMENT ON TABLE ration.time_zone_updates IS 'Internal: every release of the time zone data that was used. The highest id is in force.';
COMMENT ON COLUMN ration.time_zone_updates.built_in IS 'The data is in the binary, and has no rows in time_zone_rules.';
COMMENT ON COLUMN ration.time_zone_updates.last_limit_id IS
    'Limits up to this id keep the previous data until the window that contains effective_at ends.';

CREATE TABLE ration.time_zone_rules (
    update_id integer NOT NULL,
    name      text    NOT NULL,
    tzif      bytea   NOT NULL,
    PRIMARY KEY (name, update_id)
);
COMMENT ON TABLE ration.time_zone_rules IS 'Internal: the zone files that `ration timezones load` supplied.';

-- The counters of the limits that exist by now were keyed by 2025c.
INSERT INTO ration.time_zone_updates VALUES (1, '2025c', true, 'epoch', 0);
INSERT INTO ration.time_zone_updates
SELECT 2, '2026c', true, now, (SELECT coalesce(max(id), 0) FROM ration.limits) FROM ration.clock;
