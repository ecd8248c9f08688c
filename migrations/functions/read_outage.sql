-- Returns the latest outage in the time of ration.clock, or nulls if that clock is stopped.
CREATE FUNCTION ration.read_outage(OUT start timestamptz, OUT "end" timestamptz, OUT grace_end timestamptz)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
AS $$
DECLARE
    shift interval := (SELECT clock_offset FROM ration.settings WHERE clock_stopped_at IS NULL);
BEGIN
    SELECT o.start + shift, o."end" + shift, o.grace_end + shift INTO start, "end", grace_end
    FROM ration.find_outage(clock_timestamp()) AS o;
END $$;
