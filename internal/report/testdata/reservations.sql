-- Settled reservations number $1 to $2, four a second from the first of March, left
-- for the rollup in batches of 100. Half go round a million users, and half to a few.
-- Each user gets a counter; one call in ten leaves a refusal, and one in fifty an alert.
WITH calls AS (
    SELECT n, lpad(to_hex(n), 32, '0')::uuid AS id, at, date_trunc('month', at, 'UTC') AS month,
           'user-' || CASE WHEN n % 2 = 0 THEN n / 2 * 7919 % 1000000 ELSE (random() ^ 8 * 999999)::bigint END AS user_id,
           format('{"feature":"f%s","model":"m%s","tenant":"t%s"}', n % 5, n % 7, n / 3 % 200) AS labels,
           (random() * 4000)::bigint AS tokens
    FROM generate_series($1::bigint, $2::bigint) AS n, LATERAL (SELECT '2026-03-01Z'::timestamptz + n * interval '250 ms' AS at) AS t
), history AS (
    INSERT INTO ration.history (id, step, at, kind, actor, user_id, labels, expires_at, tokens, cost_nanousd)
    SELECT id, step, at, (ARRAY['reserve', 'settle'])[step + 1], 'backend', (ARRAY[user_id])[step + 1], (ARRAY[labels])[step + 1],
           (ARRAY[at + interval '10 minutes'])[step + 1], tokens, tokens * 1000
    FROM (SELECT *, generate_series(0, 1) AS step FROM calls) AS steps
), counters AS (
    INSERT INTO ration.counters (limit_id, period, subject, used, revision)
    SELECT 1, month, user_id, tokens, 1 FROM calls WHERE n % 2 = 0 AND n < 2000000
), refusals AS (
    INSERT INTO ration.refusals
    SELECT date_trunc('minute', at), at, 1, tokens, 1, 0, 1, false, user_id, 'monthly', 'exhausted' FROM calls WHERE n % 20 < 2
    ON CONFLICT DO NOTHING
), alerts AS (
    INSERT INTO ration.alerts (at, limit_id, subject, window_start, threshold, used, max, logged, post_at)
    SELECT at, 1, user_id, at, 80, 1, 1, true, NULL FROM calls WHERE n % 50 = 0
)
INSERT INTO ration.rollup_queue (label_sets, label_set, hour_number, user_id, requests, tokens, cost_nanousd)
SELECT array_agg(labels), ARRAY(SELECT generate_series(1, 100)), array_agg(extract(epoch FROM at)::bigint / 3600),
       array_agg(user_id), array_agg(1), array_agg(tokens), array_agg(tokens * 1000)
FROM calls GROUP BY n / 100;
