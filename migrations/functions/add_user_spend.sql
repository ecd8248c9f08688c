-- Adds one page of a round's sums by user to the tables. They are of one day, in key order up to page_end.
CREATE FUNCTION ration.add_user_spend(
    token bigint, page_end bytea, day_number integer,
    user_ids text[], hour_numbers integer[], label_sets text[], label_hashes uuid[],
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

    INSERT INTO ration.user_spend_by_hour AS s (day, user_id, hour, labels_hash, labels, requests, tokens, cost_nanousd)
    SELECT page_day, unnest(user_ids), to_timestamp(unnest(hour_numbers) * 3600::float8), unnest(label_hashes), unnest(label_sets),
           unnest(request_sums), unnest(token_sums), unnest(cost_sums)
    ON CONFLICT (day, user_id, hour, labels_hash) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd;

    INSERT INTO ration.user_spend_by_month AS s (
        month, user_id, last_day, requests, tokens, cost_nanousd, last_day_requests, last_day_tokens, last_day_cost_nanousd
    )
    SELECT page_month, user_id, page_day, sum(requests), sum(tokens), sum(cost_nanousd), sum(requests), sum(tokens), sum(cost_nanousd)
    FROM (
        SELECT unnest(user_ids) COLLATE "C" AS user_id, unnest(request_sums) AS requests, unnest(token_sums) AS tokens, unnest(cost_sums) AS cost_nanousd
    ) AS page
    GROUP BY user_id ORDER BY user_id
    ON CONFLICT (month, user_id) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd,
        last_day = greatest(s.last_day, excluded.last_day),
        last_day_requests = ration.merge_last_day(s.last_day, s.last_day_requests, excluded.last_day, excluded.last_day_requests),
        last_day_tokens = ration.merge_last_day(s.last_day, s.last_day_tokens, excluded.last_day, excluded.last_day_tokens),
        last_day_cost_nanousd = ration.merge_last_day(s.last_day, s.last_day_cost_nanousd, excluded.last_day, excluded.last_day_cost_nanousd);

    INSERT INTO ration.total_spend_by_hour AS s (hour, requests, tokens, cost_nanousd)
    SELECT to_timestamp(hour_number * 3600::float8), sum(requests), sum(tokens), sum(cost_nanousd)
    FROM (
        SELECT unnest(hour_numbers) AS hour_number, unnest(request_sums) AS requests, unnest(token_sums) AS tokens, unnest(cost_sums) AS cost_nanousd
    ) AS page
    GROUP BY hour_number
    ON CONFLICT (hour) DO UPDATE
    SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens, cost_nanousd = s.cost_nanousd + excluded.cost_nanousd;
END $$;
