-- Returns the $4 highest keys of the ledger that user $1 has below ($2, $3). The days are
-- visited in order, so the sort is incremental and reads no more days than it needs.
SELECT r.created_at, r.id
FROM (SELECT day FROM ration.history_days WHERE day <= ($2::timestamptz AT TIME ZONE 'UTC')::date ORDER BY day DESC) AS d,
LATERAL (
    SELECT coalesce(occurred_at, at) AS created_at, id
    FROM ration.history
    WHERE step = 0 AND (coalesce(occurred_at, at) AT TIME ZONE 'UTC')::date = d.day AND user_id = $1
      AND kind IN ('reserve', 'record') AND (coalesce(occurred_at, at), id) < ($2, $3)
    ORDER BY 1 DESC, 2 DESC
    LIMIT $4
) AS r
ORDER BY d.day DESC, r.created_at DESC, r.id DESC
LIMIT $4;
