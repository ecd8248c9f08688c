-- Does nothing until a later migration retires it; from then on it raises SQLSTATE RA100,
-- as every retired function does.
--
-- A function that was waiting for a table lock during a migration resumes with its old
-- body, so a function that writes calls this after it first reads a table. A statement
-- that writes without any other function calls this too.
CREATE FUNCTION ration.check_version() RETURNS boolean LANGUAGE sql STABLE RETURN true;
