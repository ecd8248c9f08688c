-- Raises disk_full unless Postgres can store a call and has space for more. A small write
-- alone proves nothing, because it can fit in a page that is already allocated.
CREATE FUNCTION ration.check_disk_space() RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms' SET work_mem = '64kB'
AS $$
BEGIN
    -- With this work_mem, the rows take about 2 MB in a temporary file.
    PERFORM count(*) FROM generate_series(1, 150000);
    INSERT INTO ration.history (id, step, at, kind, actor) VALUES (gen_random_uuid(), 0, now(), 'record', 'ration');
    RAISE SQLSTATE 'RA002';
EXCEPTION WHEN SQLSTATE 'RA002' THEN -- rolls the insert back
END $$;
