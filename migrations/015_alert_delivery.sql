-- A threshold fires again after the maximum is raised.
ALTER TABLE ration.alerts DROP CONSTRAINT alerts_pkey;
ALTER TABLE ration.alerts ADD PRIMARY KEY (limit_id, subject, window_start, threshold, max);

-- The state that a webhook's responses impose on every replica.
CREATE TABLE ration.webhook_endpoints (
    url_sha256      bytea PRIMARY KEY,
    disabled_at     timestamptz,
    throttled_until timestamptz
);
COMMENT ON TABLE ration.webhook_endpoints IS 'The webhooks that are disabled or throttled. Delete a row to resume posting.';
COMMENT ON COLUMN ration.webhook_endpoints.disabled_at IS 'When the receiver answered 410 Gone.';

ALTER TABLE ration.alerts ADD COLUMN first_attempt_at timestamptz;
COMMENT ON COLUMN ration.alerts.first_attempt_at IS 'When it was first posted, by the real clock.';
COMMENT ON COLUMN ration.alerts.post_at IS
    'When it is next posted, by the real clock. Null once it is delivered, or will not be posted again.';
