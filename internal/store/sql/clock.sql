SELECT (extract(epoch FROM now) * 1000000)::bigint AS unix_micros, revision FROM ration.clock;
