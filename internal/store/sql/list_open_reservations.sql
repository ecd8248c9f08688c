-- Returns the $4 highest keys of the open reservations that user $1 has below ($2, $3).
SELECT created_at, reservation_id
FROM ration.open_reservations
WHERE user_id = $1 AND (created_at, reservation_id) < ($2, $3)
ORDER BY created_at DESC, reservation_id DESC
LIMIT $4;
