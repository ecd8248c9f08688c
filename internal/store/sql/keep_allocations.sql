-- Stores what invoices need of pruned counters. $1 is the JSON that prune_counters.sql returns.
INSERT INTO ration.pruned_allocations AS p (account, limit_id, period, ends_at, credit, overage)
SELECT * FROM json_to_recordset($1::text::json)
    AS kept (account text, limit_id integer, period timestamptz, ends_at timestamptz, credit numeric, overage numeric)
ON CONFLICT (account, limit_id, period) DO UPDATE SET credit = p.credit + excluded.credit, overage = p.overage + excluded.overage;
