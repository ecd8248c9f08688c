-- Alerts that have fired, as parallel arrays that are named after the columns of their table.
CREATE TYPE ration.alert_rows AS (
    limit_id     integer[],
    subject      text[],
    window_start timestamptz[],
    threshold    integer[],
    used         bigint[],
    max          bigint[],
    shadow       boolean[]
);
