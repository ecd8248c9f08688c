INSERT INTO ration.webhook_endpoints AS e (url_sha256, disabled_at, throttled_until)
VALUES ($1, CASE WHEN $2 THEN now() END, now() + $3::interval)
ON CONFLICT (url_sha256) DO UPDATE
SET disabled_at = least(e.disabled_at, excluded.disabled_at), throttled_until = greatest(e.throttled_until, excluded.throttled_until)
