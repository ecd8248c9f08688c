package store

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/migrations"
)

// migration is one numbered change to the schema or to the stored data.
type migration struct {
	version int
	name    string
	apply   migrationFunc
	// The work of the online phase.
	indexes  []onlineIndex
	backfill *backfill // may be nil
}

func (m migration) formatTitle() string {
	return fmt.Sprintf("migration %03d (%s)", m.version, strings.ReplaceAll(m.name, "_", " "))
}

// migrationFunc runs in the transaction of [Store.Migrate], which has locked every table.
// It must use only tx, cannot call the functions in migrations/functions, and runs again
// if the transaction is retried.
type migrationFunc func(ctx context.Context, s *Store, tx pgx.Tx) error

// schemaDefinition is the schema that one build of Ration needs.
type schemaDefinition struct {
	migrations []migration       // in order of version
	functions  map[string]string // the source of each function and argument type, by name
	// functionSuffix is appended to the name of each installed function. It has the schema
	// version and a hash of all the sources, so builds that differ in either share no function.
	functionSuffix string
}

// getCurrentDefinition returns this build's definition. It is set in init because the Go
// migrations refer to it, which a variable's initializer cannot do.
var getCurrentDefinition func() *schemaDefinition

func init() { getCurrentDefinition = sync.OnceValue(loadDefinition) }

func loadDefinition() *schemaDefinition {
	// A migration that is written in Go has a file with only a comment, which gives it its number.
	goMigrations := map[string]migrationFunc{"lower_case_subjects": migrateSubjectCase}
	backfills := readScripts("backfill/*.sql")
	var all []migration
	for fileName, script := range readScripts("*.sql") {
		number, name, _ := strings.Cut(fileName, "_")
		version, err := strconv.Atoi(number)
		if err != nil {
			panic(err) // the files are embedded
		}
		apply := goMigrations[name]
		if apply == nil {
			apply = func(ctx context.Context, s *Store, tx pgx.Tx) error {
				return execScript(ctx, tx, qualifyNames(script, s.schema, func(name string) string { return name }))
			}
		}
		next := migration{version: version, name: name, apply: apply, indexes: findOnlineIndexes(script)}
		if fill, ok := backfills[fileName+".fill"]; ok {
			next.backfill = &backfill{tables: backfills[fileName+".tables"], fill: fill, pruned: backfills[fileName+".pruned"]}
		}
		all = append(all, next)
	}
	return newSchemaDefinition(all, readScripts("functions/*.sql"))
}

func newSchemaDefinition(all []migration, functions map[string]string) *schemaDefinition {
	slices.SortFunc(all, func(a, b migration) int { return cmp.Compare(a.version, b.version) })
	hash := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(functions)) {
		hash.Write([]byte(functions[name]))
	}
	d := &schemaDefinition{migrations: all, functions: functions}
	d.functionSuffix = fmt.Sprintf("_v%d_%x", d.getLatestVersion(), hash.Sum(nil)[:4])
	return d
}

// readScripts returns the embedded files that match pattern, by base name without ".sql".
func readScripts(pattern string) map[string]string {
	paths, _ := fs.Glob(migrations.Files, pattern) // the pattern is a constant
	scripts := make(map[string]string, len(paths))
	for _, filePath := range paths {
		text, _ := migrations.Files.ReadFile(filePath) // an embedded file can always be read
		scripts[strings.TrimSuffix(path.Base(filePath), ".sql")] = string(text)
	}
	return scripts
}

func (d *schemaDefinition) getLatestVersion() int { return d.migrations[len(d.migrations)-1].version }

func (d *schemaDefinition) listMigrationsAfter(version int) []migration {
	return slices.DeleteFunc(slices.Clone(d.migrations), func(m migration) bool { return m.version <= version })
}

// resolveFunction appends functionSuffix to name if it is one of the functions.
func (d *schemaDefinition) resolveFunction(name string) string {
	if _, ok := d.functions[name]; ok {
		return name + d.functionSuffix
	}
	return name
}

// sortFunctions returns the names of the functions and types, each after those that it names.
// Postgres resolves argument types, and the calls in a LANGUAGE sql function, at its creation.
func (d *schemaDefinition) sortFunctions() (sorted []string) {
	visited := map[string]bool{}
	var visit func(name string)
	visit = func(name string) {
		source, ok := d.functions[name]
		if !ok || visited[name] {
			return
		}
		visited[name] = true
		for _, reference := range qualifiedName.FindAllString(source, -1) {
			visit(strings.TrimPrefix(reference, DefaultSchema+"."))
		}
		sorted = append(sorted, name)
	}
	for _, name := range slices.Sorted(maps.Keys(d.functions)) {
		visit(name)
	}
	return sorted
}

// execScript executes each statement of script with args.
func execScript(ctx context.Context, tx pgx.Tx, script string, args ...any) error {
	for _, statement := range splitStatements(script) {
		if _, err := tx.Exec(ctx, statement, args...); err != nil {
			return err
		}
	}
	return nil
}

// splitStatements cuts script after each line that ends in a semicolon, outside comments and
// $$ quotes. Citus can forward a DDL statement to a worker only if it is sent alone.
func splitStatements(script string) (statements []string) {
	var statement string
	for line := range strings.Lines(script) {
		statement += line
		line = strings.TrimSpace(line)
		if strings.HasSuffix(line, ";") && !strings.HasPrefix(line, "--") && strings.Count(statement, "$$")%2 == 0 {
			statements, statement = append(statements, statement), ""
		}
	}
	if strings.TrimSpace(statement) != "" {
		statements = append(statements, statement)
	}
	return statements
}
