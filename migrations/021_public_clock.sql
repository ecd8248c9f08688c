-- The documented queries join the views with ration.clock, so every role that may use
-- the schema may read it. It has only the time and two revision numbers.
GRANT SELECT ON ration.clock TO PUBLIC;
