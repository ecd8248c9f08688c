-- Replaces each day's one reservation with :per_day like it, spread over ten hours
-- and over a fifth of the :users, and sets the counters to match.
CREATE TABLE originals AS SELECT dense_rank() OVER (ORDER BY at) AS day, * FROM ration.history;
CREATE TABLE counted AS TABLE ration.counters;
TRUNCATE ration.history, ration.counters;
CREATE VIEW calls AS
SELECT day, n, at + n * (interval '10 hours' / :per_day) AS at,
       'user' || (day * :users / 10 + (hashint8(day * :per_day + n) & 2147483647) % (:users / 5)) % :users AS user_id
FROM (SELECT day, at, generate_series(1, :per_day) AS n FROM originals WHERE step = 0) AS numbered;

-- Once for each day. Request ids are UUIDv7s, as the Go client's are.
INSERT INTO ration.history (
    id, step, at, expires_at, user_id, request_id,
    kind, actor, labels, terms, tokens, input_tokens, output_tokens, cost_nanousd
)
SELECT c.id, o.step, c.at + o.step * interval '2 seconds', c.at + (o.expires_at - o.at),
       CASE o.step WHEN 0 THEN c.user_id END, CASE o.step WHEN 0 THEN c.request_id END,
       o.kind, o.actor, o.labels, o.terms, o.tokens, o.input_tokens, o.output_tokens, o.cost_nanousd
FROM (
    SELECT *, (millis || encode(substr(sha256(user_id::bytea || '\x00' || request_id::bytea), 7, 10), 'hex'))::uuid AS id
    FROM (
        SELECT *, (millis || '70008000' || lpad(to_hex(n), 12, '0'))::uuid::text AS request_id
        FROM (SELECT *, lpad(to_hex((date_part('epoch', at) * 1000)::bigint), 12, '0') AS millis FROM calls WHERE day = :day OFFSET 0) AS timed
        OFFSET 0
    ) AS requested
    OFFSET 0
) AS c
JOIN originals AS o USING (day);

SET LOCAL work_mem = '512MB';
WITH by_day AS (SELECT date_trunc('day', min(at), 'UTC') AS day, user_id, count(*) AS calls FROM calls GROUP BY calls.day, user_id)
INSERT INTO ration.counters (limit_id, period, subject, used, max, revision, ends_at)
SELECT c.limit_id, c.period, CASE c.subject WHEN '' THEN '' ELSE d.user_id END COLLATE "C",
       sum(d.calls * CASE c.period WHEN d.day THEN c.used ELSE c.used / 10 END), min(c.max), min(c.revision), min(c.ends_at)
FROM by_day AS d
JOIN counted AS c ON c.period = d.day OR c.ends_at IS NULL OR c.subject = ''
GROUP BY 1, 2, 3;
