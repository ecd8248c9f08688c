package store

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"
)

// MigrateAsLaterRelease migrates as would a build that has one more migration.
func (s *Store) MigrateAsLaterRelease(ctx context.Context, apply func(pgx.Tx) error, options ...MigrateOption) error {
	return s.migrateWithAdded(ctx, migration{apply: func(_ context.Context, _ *Store, tx pgx.Tx) error { return apply(tx) }}, options)
}

// MigrateWithOnlinePhase migrates as would a build that has one more migration, with a backfill.
func (s *Store) MigrateWithOnlinePhase(ctx context.Context, script, tables, fill string, chunkSize int, options ...MigrateOption) error {
	apply := func(ctx context.Context, _ *Store, tx pgx.Tx) error { return execScript(ctx, tx, script) }
	added := migration{apply: apply, indexes: findOnlineIndexes(script), backfill: &backfill{tables: tables, fill: fill}}
	return s.migrateWithAdded(ctx, added, append(options, func(m *migrator) { m.chunkSize = chunkSize }))
}

func (s *Store) migrateWithAdded(ctx context.Context, added migration, options []MigrateOption) error {
	current := getCurrentDefinition()
	added.version, added.name = current.getLatestVersion()+1, "added"
	_, err := s.migrateTo(ctx, newSchemaDefinition(append(slices.Clone(current.migrations), added), current.functions), options...)
	return err
}

// MigrateWithOtherFunctions migrates as would a build with the same migrations and two more
// functions, of which the first in alphabetical order calls the second.
func (s *Store) MigrateWithOtherFunctions(ctx context.Context) error {
	current := getCurrentDefinition()
	functions := maps.Clone(current.functions)
	functions["a_caller"] = "CREATE FUNCTION ration.a_caller() RETURNS integer RETURN ration.z_callee();"
	functions["z_callee"] = "CREATE FUNCTION ration.z_callee() RETURNS integer RETURN 1;"
	_, err := s.migrateTo(ctx, newSchemaDefinition(slices.Clone(current.migrations), functions))
	return err
}

// MigrateSubjectCase runs the migration lower_case_subjects again.
func (s *Store) MigrateSubjectCase(ctx context.Context) error {
	return pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error { return migrateSubjectCase(ctx, s, tx) })
}
