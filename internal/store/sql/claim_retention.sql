UPDATE ration.pruned SET claimed_until = statement_timestamp() + $2::interval
WHERE (completed_before IS NULL OR completed_before < $1)
  AND (claimed_until IS NULL OR claimed_until < statement_timestamp())
  AND ration.check_version();
