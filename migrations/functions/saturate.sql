-- Converts a sum to a bigint. Null becomes 0, and a sum that overflows becomes the largest bigint.
CREATE FUNCTION ration.saturate(total numeric) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN least(coalesce(total, 0), 9223372036854775807);
