-- Updates or deletes the counters of limit $1 that the JSON array $2 describes.
WITH changes AS (
    SELECT existing.ctid AS row_id, u.*
    FROM json_to_recordset($2) AS u (
        period timestamptz, subject text, deleted boolean, used bigint, reserved bigint, granted bigint,
        ends_at timestamptz, timeline text, memo json
    ),
    LATERAL (SELECT ctid FROM ration.counters AS c WHERE (c.limit_id, c.period, c.subject) = ($1, u.period, u.subject) OFFSET 0) AS existing
), deleted AS (
    DELETE FROM ration.counters WHERE ctid = ANY (ARRAY(SELECT row_id FROM changes WHERE deleted))
)
UPDATE ration.counters AS c
SET used = u.used, reserved = u.reserved, granted = u.granted, timeline = decode(u.timeline, 'base64'), memo = u.memo,
    revision = c.revision + 1, ends_at = CASE WHEN u.timeline IS NULL THEN c.ends_at ELSE u.ends_at END
FROM changes AS u
WHERE c.ctid = u.row_id AND NOT u.deleted;
