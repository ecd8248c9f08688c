-- Records the cut of the latest prune in the progress of migration $1. It changes no row if nothing
-- was pruned, or if a cut is already recorded. The alias is positional, because migration 011 renames the column.
UPDATE ration.backfill_progress SET pruned_before = cut
FROM ration.pruned AS p (cut)
WHERE version = $1 AND backfill_progress.pruned_before IS NULL AND cut IS NOT NULL;
