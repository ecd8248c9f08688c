-- Returns every stored limit, and again under the negated id, which keys the counters of its members.
SELECT id * sign, name, per, unit, "window", reset_day FROM ration.limits, (VALUES (1), (-1)) AS s (sign) ORDER BY 1;
