-- What the console reads: whose counter refused a call, and who changed what.

ALTER TABLE ration.refusals ADD COLUMN retry_at timestamptz, ADD COLUMN account text COLLATE "C", ADD COLUMN labels jsonb;
COMMENT ON COLUMN ration.refusals.labels IS 'Those of the last call, without the plan of its account. Null in the rows of stored format 1.';
CREATE INDEX refusals_account ON ration.refusals (account, minute) WHERE account IS NOT NULL;

ALTER TABLE ration.refusals_by_hour ADD COLUMN call_count bigint NOT NULL DEFAULT 0;
COMMENT ON COLUMN ration.refusals_by_hour.call_count IS
    'The calls whose denial named this limit, so each refused call counts once. Stored format 1 counted a call under every limit.';
UPDATE ration.refusals_by_hour SET call_count = count WHERE NOT shadow;

CREATE INDEX IF NOT EXISTS alerts_limit_at ON ration.alerts (limit_id, at);
DROP INDEX ration.alerts_at;

-- Citus cannot add an identity column, so each insert computes the id.
ALTER TABLE ration.actions ADD COLUMN id bigint NOT NULL DEFAULT 0, ADD COLUMN scope jsonb;
COMMENT ON COLUMN ration.actions.id IS 'Orders the actions of one instant.';
COMMENT ON COLUMN ration.actions.scope IS 'The labels of the counter or the pause, with its user under "user".';

UPDATE ration.actions AS a SET id = numbered.id
FROM (SELECT ctid AS location, row_number() OVER (PARTITION BY at ORDER BY ctid) AS id FROM ration.actions) AS numbered
WHERE a.ctid = numbered.location;
UPDATE ration.actions SET scope = coalesce(detail -> 'labels', '{}') || (detail - 'labels') WHERE kind IN ('pause', 'resume');
-- Citus refuses jsonb_build_object, which is not immutable, inside a CASE of an UPDATE, so these are two statements.
UPDATE ration.actions AS a SET scope = jsonb_object(ARRAY[l.per[1], a.detail ->> 'subject'])
FROM ration.limits AS l
WHERE a.kind = 'override' AND l.name = a.detail ->> 'limit' AND cardinality(l.per) = 1;
-- A subject of several values is a JSON array, in the order of per.
UPDATE ration.actions AS a
SET scope = (
    SELECT jsonb_object_agg(name, (a.detail ->> 'subject')::jsonb -> (position::integer - 1))
    FROM unnest(l.per) WITH ORDINALITY AS per (name, position)
)
FROM ration.limits AS l
WHERE a.kind = 'override' AND l.name = a.detail ->> 'limit' AND cardinality(l.per) > 1;

CREATE INDEX actions_at ON ration.actions (at, id);
CREATE INDEX actions_scope ON ration.actions USING gin (scope jsonb_path_ops) WHERE scope IS NOT NULL;
CREATE INDEX actions_account ON ration.actions ((detail ->> 'account')) WHERE kind = 'account';
CREATE INDEX actions_policy ON ration.actions (at) WHERE kind = 'policy';

CREATE TABLE ration.action_requests (
    kind             text    NOT NULL,
    request_id       text    NOT NULL,
    arguments_sha256 bytea   NOT NULL,
    changed          boolean NOT NULL,
    PRIMARY KEY (kind, request_id)
);
COMMENT ON TABLE ration.action_requests IS 'Internal: the request ids of overrides, pauses and resumes. They are never pruned.';
