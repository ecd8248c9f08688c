-- Accounts: each customer's plan, seats, billing schedule and maximums.

ALTER TABLE ration.settings ADD COLUMN accounts_revision bigint NOT NULL DEFAULT 0, ADD COLUMN account_counters_revision bigint NOT NULL DEFAULT 0;
COMMENT ON COLUMN ration.settings.accounts_revision IS 'Raised by each change to an account, so that replicas drop those that they have cached.';
COMMENT ON COLUMN ration.settings.account_counters_revision IS 'The accounts_revision up to which imports have updated their accounts'' open counters.';

CREATE OR REPLACE VIEW ration.clock AS
SELECT coalesce(clock_stopped_at, clock_timestamp() + clock_offset) AS now, revision, overrides_revision, accounts_revision
FROM ration.settings;

CREATE TABLE ration.account_records (
    revision       bigint           NOT NULL,
    updated_at     timestamptz      NOT NULL,
    seats          integer          NOT NULL,
    is_removed     boolean          NOT NULL,
    id             text COLLATE "C" PRIMARY KEY,
    plan           text             NOT NULL,
    billing_anchor text             NOT NULL,
    timezone       text             NOT NULL,
    maximums       jsonb,
    schedule       json
);
CREATE INDEX account_records_revision ON ration.account_records (revision);
COMMENT ON TABLE ration.account_records IS 'Internal: every account that was ever set. Zero or empty text means unset. Read them in ration.accounts.';
COMMENT ON COLUMN ration.account_records.revision IS 'The accounts_revision of the last change.';
COMMENT ON COLUMN ration.account_records.maximums IS 'By limit name; nano-dollars for usd.';
COMMENT ON COLUMN ration.account_records.schedule IS 'Every change of anchor or zone, and every reset. The billing windows follow from it.';

CREATE TABLE ration.accounts_lock (
    only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT accounts_lock_has_one_row CHECK (only_row)
);
COMMENT ON TABLE ration.accounts_lock IS 'Internal: its row lock serializes changes to accounts, so that they lock ration.settings only to commit.';
INSERT INTO ration.accounts_lock DEFAULT VALUES;

CREATE TABLE ration.account_uploads (
    upload_id   text        NOT NULL,
    part_number integer     NOT NULL,
    uploaded_at timestamptz NOT NULL DEFAULT now(),
    data        bytea       NOT NULL,
    PRIMARY KEY (upload_id, part_number)
);
COMMENT ON TABLE ration.account_uploads IS 'Internal: the parts of CSV files that have not been imported yet.';

CREATE VIEW ration.accounts AS
SELECT a.id AS account,
       nullif(a.plan, '') AS plan,
       greatest(a.seats, 1) AS seats,
       nullif(a.billing_anchor, '') AS billing_anchor,
       nullif(a.timezone, '') AS timezone,
       coalesce((
           SELECT jsonb_object_agg(m.key, CASE WHEN m.value::bigint = 9223372036854775807 THEN '"unlimited"'
                                               WHEN l.unit = 'usd' THEN to_jsonb(trim_scale(ration.dollars(m.value::bigint)))
                                               ELSE m.value END)
           FROM jsonb_each(a.maximums) AS m JOIN ration.limits AS l ON l.name = m.key
       ), '{}') AS max,
       a.updated_at
FROM ration.account_records AS a
WHERE NOT a.is_removed;
COMMENT ON VIEW ration.accounts IS 'One row per account.';
COMMENT ON COLUMN ration.accounts.billing_anchor IS 'A time on the clocks of timezone, or an instant if it ends in Z.';
COMMENT ON COLUMN ration.accounts.max IS 'The account''s own maximums by limit name: a number in the unit, dollars for usd, or "unlimited".';
