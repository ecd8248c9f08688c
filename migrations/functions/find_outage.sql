-- Returns the latest interval of more than a second without a heartbeat, in real time.
-- Outages that follow each other within the grace period are merged.
CREATE FUNCTION ration.find_outage(now timestamptz, OUT start timestamptz, OUT "end" timestamptz, OUT grace_end timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    latest record;
BEGIN
    SELECT * INTO latest FROM ration.heartbeat;
    start := latest.outage_start;
    "end" := latest.outage_end;
    IF now - latest.written_at > interval '1 second' THEN
        start := CASE WHEN latest.written_at < latest.outage_end + latest.grace_period THEN start ELSE latest.written_at END;
        "end" := now;
    END IF;
    grace_end := "end" + latest.grace_period;
END $$;
