-- Adds one page of a round's sums by account to a table. They are of one day, in key order up to
-- page_end. user_ids is null for the sums by day.
CREATE FUNCTION ration.add_account_spend(
    token bigint, page_end bytea, day_number integer,
    accounts text[], periods timestamptz[], user_ids text[], models text[], limit_lists text[], price_sums bigint[],
    request_sums bigint[], token_sums bigint[], cost_sums bigint[]
) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '2s'
AS $$
DECLARE
    page_day date := date '1970-01-01' + day_number;
BEGIN
    PERFORM ration.renew_rollup_lease(token);
    UPDATE ration.rollup_state SET last_key = page_end;

    IF user_ids IS NULL THEN
        INSERT INTO ration.account_spend_by_day AS s (day, account, period, model, limit_ids, requests, tokens, cost_nanousd, price)
        SELECT page_day, unnest(accounts), unnest(periods), unnest(models), unnest(limit_lists)::integer[],
               unnest(request_sums), unnest(token_sums), unnest(cost_sums), unnest(price_sums)
        ON CONFLICT (account, period, day, model, limit_ids) DO UPDATE
        SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens,
            cost_nanousd = s.cost_nanousd + excluded.cost_nanousd, price = s.price + excluded.price;
    ELSE
        INSERT INTO ration.account_spend_by_user AS s (last_day, account, period, user_id, model, limit_ids, requests, tokens, cost_nanousd, price)
        SELECT page_day, unnest(accounts), unnest(periods), unnest(user_ids), unnest(models), unnest(limit_lists)::integer[],
               unnest(request_sums), unnest(token_sums), unnest(cost_sums), unnest(price_sums)
        ON CONFLICT (account, period, user_id, model, limit_ids) DO UPDATE
        SET requests = s.requests + excluded.requests, tokens = s.tokens + excluded.tokens,
            cost_nanousd = s.cost_nanousd + excluded.cost_nanousd, price = s.price + excluded.price,
            last_day = greatest(s.last_day, excluded.last_day);
    END IF;
END $$;
