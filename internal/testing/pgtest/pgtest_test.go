package pgtest_test

import (
	"os"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/testing/pgtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

func TestEachDatabaseIsEmptyAndHasNoSuperuser(t *testing.T) {
	for range 3 {
		var url string
		t.Run("create", func(t *testing.T) {
			url = pgtest.NewDatabase(t)
			conn, err := pgx.Connect(t.Context(), url) // It stays open, and DROP DATABASE must still succeed.
			if err != nil {
				t.Fatal(err)
			}
			if _, err := conn.Exec(t.Context(), "CREATE SCHEMA ration"); err != nil {
				t.Fatal(err)
			}
			if got := conn.PgConn().ParameterStatus("is_superuser"); got != "off" {
				t.Errorf("is_superuser = %q", got)
			}
		})
		if _, err := pgx.Connect(t.Context(), url); err == nil {
			t.Error("the database outlived its test")
		}
	}
}
