-- Locks a reservation against pruning until the commit, and returns whether it exists. It
-- runs as its owner because locking a row requires the UPDATE privilege, which replicas do
-- not have on the history.
CREATE FUNCTION ration.lock_reservation(reservation_id uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM ration.history WHERE id = reservation_id AND step = 0 FOR KEY SHARE;
    RETURN FOUND;
END $$;
