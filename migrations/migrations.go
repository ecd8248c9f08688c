// Package migrations holds Ration's schema as SQL files. They name the schema "ration",
// for which the store substitutes the configured one.
//
// The numbered files define tables, indexes and views. They are applied once, in order,
// and a released one never changes. They cannot call the functions below.
//
// Work that grows with the history is done before calls stop, on the schema of any earlier
// release. An index that a migration creates with IF NOT EXISTS is built concurrently then. For
// the migration NAME.sql, backfill/NAME.tables.sql drops and creates new tables, and each statement
// of backfill/NAME.fill.sql adds to them the events with at >= $1 and at < $2. It runs for disjoint
// ranges that cover all time, before NAME.sql, and must not depend on the order of the events.
// If history was pruned, backfill/NAME.pruned.sql runs once, to add what older tables have of it.
//
// Each file in the directory functions defines the function, or the argument type, that it is
// named after, and may be edited freely. The store installs them after the numbered files,
// and appends a version to their names, so that a replica runs only the functions that it was
// built with. The functions in migrations 003 to 009 are obsolete, except for locator, dollars
// and timeline_value, on which an index and the views depend.
//
// A batch's statements are functions because a function keeps its plans without prepared
// statements, and so is as fast through PgBouncer as without. They take rows as parallel
// arrays, and a short or null one is padded with nulls. Their SET clauses leave the planner
// only index lookups, because a plan made while the tables were small is many times slower
// once they have grown. Their lock_timeout keeps one locked row from stopping every caller.
package migrations

import "embed"

// Files holds the numbered migrations and the directories backfill and functions.
//
//go:embed *.sql */*.sql
var Files embed.FS
