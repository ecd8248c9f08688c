INSERT INTO ration.pruned_totals AS c (limit_id, period, subject, slot, ends_at, used, granted)
SELECT unnest(@limits::integer[]), unnest(@periods::timestamptz[]), unnest(@subjects::text[]), unnest(@slots::timestamptz[]),
       nullif(unnest(@ends::timestamptz[]), 'epoch'), unnest(@used::bigint[]), unnest(@granted::bigint[])
ON CONFLICT (limit_id, period, subject, slot) DO UPDATE
SET used = c.used + excluded.used, granted = c.granted + excluded.granted;
