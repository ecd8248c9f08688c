package main

import (
	"strings"
	"testing"

	"github.com/ration/ration/internal/testing/pgtest"
)

func TestNoErrorQuotesTheDatabasePassword(t *testing.T) {
	t.Parallel()
	missingSocket := "host=" + t.TempDir()
	for _, url := range []string{
		"postgres://ration:hunter2@/ration?" + missingSocket,
		"postgres://ration:hunter2@/ration?sslmode=bad&" + missingSocket,
		"postgres://ration:hunter2%zz@/ration?" + missingSocket,
		"postgres://ration:hunter2/x@/ration?" + missingSocket,
		"postgres://ration:x@hunter2@/ration?" + missingSocket,
		"postgres://:1/hunter2@/ration?" + missingSocket,
		"postgres://ration:x@hunter2@[/ration?" + missingSocket,
		"postgres:///ration?password=hunter2&port=bad&" + missingSocket,
		"postgres:///ration?sslpassword=hunter2&pool_max_conns=bad&" + missingSocket,
		"postgress://ration:hunter2@/ration",
		" postgres://ration:hunter2@/ration?" + missingSocket,
		"password = hunter2 port=bad " + missingSocket,
		"password=two hunter2 " + missingSocket,
	} {
		var output strings.Builder
		if code := runCLI(t.Context(), []string{"migrate", "--database-url", url}, &output, &output); code != exitFailed || strings.Contains(output.String(), "hunter2") {
			t.Errorf("%s exited %d: %s", url, code, &output)
		}
	}
}

func TestConcurrentMigrationsApplyOnce(t *testing.T) {
	t.Parallel()
	url := pgtest.NewDatabase(t)
	outputs := make(chan string)
	for range 5 {
		go func() {
			var output strings.Builder
			runCLI(t.Context(), []string{"migrate", "--json", "--schema=other", "--database-url", url}, &output, &output)
			outputs <- output.String()
		}()
	}
	var workers []string
	for range 5 {
		if output := <-outputs; output != "{\"applied\":0}\n" {
			workers = append(workers, output)
		}
	}
	if len(workers) != 1 || !strings.HasPrefix(workers[0], `{"applied":`) {
		t.Errorf("expected exactly one process to apply migrations: %q", workers)
	}
}
