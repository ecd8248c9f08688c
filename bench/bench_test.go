package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/internal/testing/testcluster"
)

// A rate is valid only if the calls were stored, so checkStore must detect a lost charge.
func TestRoundChecksTheRows(t *testing.T) {
	// Not t.TempDir, whose parent is not accessible to the user that Postgres runs as under root.
	dir, err := os.MkdirTemp("", "ration-bench-") //nolint:usetesting // As above.
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	o := &options{dataDir: dir, warmUp: 10 * time.Millisecond, duration: 100 * time.Millisecond}
	if o.ration, err = testcluster.BuildRation(t.Context(), dir); err != nil {
		t.Fatal(err)
	}
	all := listScenarios()
	s := all[slices.IndexFunc(all, func(s *scenario) bool { return s.name == "tenth" })]
	s.users, s.callers = 100, 8

	for statement, expected := range map[string]string{"SELECT": "", "UPDATE ration.counters SET used = used - 1": "the acknowledged charges"} {
		err := withTrial(t.Context(), s, o, func(trial *trial) error {
			if _, err := trial.db.Exec(t.Context(), statement); err != nil {
				return err
			}
			_, err := trial.measureRound(t.Context(), 0)
			return err
		})
		if (err == nil) != (expected == "") || err != nil && !strings.Contains(err.Error(), expected) {
			t.Errorf("after %s: got %v", statement, err)
		}
	}
}
