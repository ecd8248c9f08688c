-- Returns whether the events before $1, and the cut of the latest prune, are those that the backfill of migration $2 has read.
SELECT checksum = (SELECT coalesce(bit_xor(uuid_hash_extended(id, step)), 0) FROM ration.history WHERE at < $1)
       AND pruned_before IS NOT DISTINCT FROM (SELECT pruned_before FROM ration.pruned)
FROM ration.backfill_progress WHERE version = $2;
