-- Returns whether a counter's row has the given key. IS NOT DISTINCT FROM leaves the planner
-- only the index on the locator. With = in place of BETWEEN, it would ignore an ORDER BY.
--
-- Every lookup orders by the locator, descending, and stops at the first row. While some session has
-- a snapshot open, Postgres keeps every later version of a row, and a shared counter gains thousands a
-- second. The index lists them by position in the table, so a backward scan meets the latest one first.
-- The lookup is not a function, because Citus cannot inline one that reads a distributed table.
CREATE FUNCTION ration.has_counter_key(
    row_limit integer, row_period timestamptz, row_subject text, limit_id integer, period timestamptz, subject text
) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN ration.locator(row_limit, row_period, row_subject)
           BETWEEN ration.locator(limit_id, period, subject) AND ration.locator(limit_id, period, subject)
   AND (row_limit, row_period, row_subject) IS NOT DISTINCT FROM (limit_id, period, subject);
