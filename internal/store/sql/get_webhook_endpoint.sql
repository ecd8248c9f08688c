SELECT count(disabled_at) > 0, coalesce(max(throttled_until) > now(), false)
FROM ration.webhook_endpoints
WHERE url_sha256 = $1
