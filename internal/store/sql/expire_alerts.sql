-- Time during which a webhook was throttled does not count.
UPDATE ration.alerts SET post_at = NULL
WHERE id = ANY (ARRAY(
    SELECT id FROM ration.alerts WHERE post_at < now() - $1::interval AND attempts = 0 LIMIT 10000 FOR UPDATE SKIP LOCKED))
  AND NOT EXISTS (SELECT FROM ration.webhook_endpoints WHERE disabled_at IS NULL AND throttled_until > now() - $1::interval)
