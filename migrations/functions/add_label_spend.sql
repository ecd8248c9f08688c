-- Adds one page of a round's sums by label to the tables. They are of one day, in key order up to page_end.
CREATE FUNCTION ration.add_label_spend(
    token bigint, page_end bytea, day_number integer,
    label_names text[], label_values text[], models text[],
    request_sums bigint[], token_sums bigint[], cost_sums bigint[]
) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
AS $$
DECLARE
    page_day   date := date '1970-01-01' + day_number;
    page_month date := date_trunc('month', page_day::timestamp);
BEGIN
    PERFORM ration.renew_rollup_lease(token);
    UPDATE ration.rollup_state SET last_key = page_end;

    INSERT INTO ration.label_spend_by_day AS s (day, label, value, requests, tokens, cost_nanousd)
    SELECT page_day, label, value, sum(requests), sum(tokens), sum(cost_nanousd)
    FROM (
        SELECT unnest(label_names) COLLATE "C" AS label, unnest(label_values) COLLATE "C" AS value,
               unnest(request_sums) AS requests, unnest(token_sums) AS tokens, unnest(cost_sums) AS cost_nanousd
    ) AS page
    GROUP BY label, value ORDER BY label, value
    ON CONFLICT (day, label, value) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd;

    INSERT INTO ration.label_spend_by_month AS s (month, label, value, model, requests, tokens, cost_nanousd)
    SELECT page_month, unnest(label_names), unnest(label_values), unnest(models), unnest(request_sums), unnest(token_sums), unnest(cost_sums)
    ON CONFLICT (month, label, value, model) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd;
END $$;
