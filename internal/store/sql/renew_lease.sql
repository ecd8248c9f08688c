UPDATE ration.readers SET until = statement_timestamp() + $2::interval WHERE id = $1 AND ration.check_version();
