-- References to rows of the history, as parallel arrays. (id, step) is the key. at tells a
-- row from another that took its key after a failover, and is null where that does not matter.
CREATE TYPE ration.event_refs AS (id uuid[], step integer[], at timestamptz[]);
