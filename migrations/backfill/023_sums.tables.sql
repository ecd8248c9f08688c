-- The sums of the charges, in tables shaped like the reports. A charge belongs to the UTC hour
-- in which its call was created. Amounts are numeric, so no overflow can stop the rollup.
-- Every key starts with the time, which keeps the writes in a small part of its index.
-- One transaction often updates every row of a page. With fillfactor 50 the new versions fit
-- on that page, which halves the cost. The largest table has less room, to save disk space.

DROP TABLE IF EXISTS ration.total_spend_by_hour, ration.user_spend_by_hour, ration.user_spend_by_month,
    ration.label_spend_by_day, ration.label_spend_by_month;

CREATE TABLE ration.total_spend_by_hour (
    hour         timestamptz PRIMARY KEY,
    requests     bigint      NOT NULL,
    tokens       numeric     NOT NULL,
    cost_nanousd numeric     NOT NULL
) WITH (fillfactor = 50);
COMMENT ON TABLE ration.total_spend_by_hour IS 'Internal: the charges of each hour.';

CREATE TABLE ration.user_spend_by_hour (
    hour         timestamptz NOT NULL,
    requests     bigint      NOT NULL,
    labels_hash  uuid        NOT NULL,
    day          date        NOT NULL,
    user_id      text        NOT NULL,
    labels       text        NOT NULL,
    tokens       numeric     NOT NULL,
    cost_nanousd numeric     NOT NULL
) WITH (fillfactor = 70);
-- ration.daily_usage.user_id has the default collation, so it could not use an index with
-- COLLATE "C". text_pattern_ops also compares bytes, but a primary key cannot have it.
CREATE UNIQUE INDEX user_spend_by_hour_key ON ration.user_spend_by_hour (day, user_id text_pattern_ops, hour, labels_hash);
ALTER TABLE ration.user_spend_by_hour REPLICA IDENTITY USING INDEX user_spend_by_hour_key;
COMMENT ON TABLE ration.user_spend_by_hour IS 'Internal: the charges of each user, hour and set of labels. Read them in ration.hourly_usage.';
COMMENT ON COLUMN ration.user_spend_by_hour.labels IS 'A JSON object. The default caller label is its last member.';
COMMENT ON COLUMN ration.user_spend_by_hour.labels_hash IS 'The first half of the SHA-256 of labels, which can be too long for an index.';

CREATE TABLE ration.user_spend_by_month (
    month                 date             NOT NULL,
    last_day              date             NOT NULL,
    requests              bigint           NOT NULL,
    last_day_requests     bigint           NOT NULL,
    user_id               text COLLATE "C" NOT NULL,
    tokens                numeric          NOT NULL,
    cost_nanousd          numeric          NOT NULL,
    last_day_tokens       numeric          NOT NULL,
    last_day_cost_nanousd numeric          NOT NULL,
    PRIMARY KEY (month, user_id)
) WITH (fillfactor = 50);
COMMENT ON TABLE ration.user_spend_by_month IS 'Internal: the charges of each user and month.';
COMMENT ON COLUMN ration.user_spend_by_month.last_day IS
    'The user''s latest day of the month. Its sums are kept here, so that ranking the current day needs no row of its own.';

-- Returns the amount of the later of two days, or the sum of both amounts if the days are equal.
CREATE OR REPLACE FUNCTION ration.merge_last_day(day date, amount numeric, other_day date, other_amount numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN day = other_day THEN amount + other_amount WHEN day > other_day THEN amount ELSE other_amount END;

CREATE TABLE ration.label_spend_by_day (
    requests     bigint           NOT NULL,
    day          date             NOT NULL,
    label        text COLLATE "C" NOT NULL,
    value        text COLLATE "C" NOT NULL,
    tokens       numeric          NOT NULL,
    cost_nanousd numeric          NOT NULL,
    PRIMARY KEY (day, label, value)
) WITH (fillfactor = 50);
COMMENT ON TABLE ration.label_spend_by_day IS 'Internal: the charges of each day and label value. Read them in ration.daily_label_usage.';

CREATE TABLE ration.label_spend_by_month (
    requests     bigint           NOT NULL,
    month        date             NOT NULL,
    label        text COLLATE "C" NOT NULL,
    value        text COLLATE "C" NOT NULL,
    model        text COLLATE "C" NOT NULL,
    tokens       numeric          NOT NULL,
    cost_nanousd numeric          NOT NULL,
    PRIMARY KEY (month, label, value, model)
) WITH (fillfactor = 50);
COMMENT ON TABLE ration.label_spend_by_month IS
    'Internal: the charges of each month, label value and model. Read them in ration.monthly_label_usage.';
