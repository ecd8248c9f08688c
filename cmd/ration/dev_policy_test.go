package main

import (
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestPolicyWatcherReportsOnlySaves(t *testing.T) {
	path := writeFile(t, "policy.yaml", "a")
	synctest.Test(t, func(t *testing.T) {
		saves := make(chan string, 10)
		assertSaves := func(action string, expected ...string) {
			t.Helper()
			time.Sleep(10 * policyPollInterval) // on the fake clock of synctest
			synctest.Wait()
			var actual []string
			for len(saves) > 0 {
				actual = append(actual, <-saves)
			}
			if !slices.Equal(actual, expected) {
				t.Errorf("after %s: got the saves %q, expected %q", action, actual, expected)
			}
		}
		go watchPolicyFile(t.Context(), path, []byte("a"), func(text []byte) { saves <- string(text) })
		assertSaves("the start")
		requireNoError(t, os.Chtimes(path, time.Time{}, time.Now()))
		assertSaves("a save of the same text", "a")
		requireNoError(t, os.Remove(path))
		assertSaves("a removal")
		requireNoError(t, os.WriteFile(path, []byte("b"), 0o600))
		assertSaves("a save of new text", "b")

		go watchPolicyFile(t.Context(), path, []byte("a"), func(text []byte) { saves <- string(text) })
		assertSaves("a save during startup", "b")
	})
}
