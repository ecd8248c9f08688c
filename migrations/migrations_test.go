package migrations_test

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/ration/ration/migrations"
)

// A database that has applied a migration never sees a change to it.
func TestReleasedMigrationsAreUnchanged(t *testing.T) {
	for name, expected := range map[string]string{
		"001_rules.sql":    "5615a67b08aaaeb4b245285e7285ef428c7c98da72d6cadb5f21cdd764daf93b",
		"002_counting.sql": "d74ab1f12dd012fa9142c5c912d1a24569e209c8b2eba0d9455a811173bd0c64",
		"003_read.sql":     "6002508d7befdf55dfbb18d7e4de8b4bbd15a7f99a2d37bb774919373a54c3e7",
		"004_lock.sql":     "ed4ee4fa13ec511d97815b97dcf404d70bce3885ed1225fbf47e816c10554ed4",
		"005_write.sql":    "2a0249d3cc6a929b4099b5497119586a953463366b5f165e62d69383392b8935",
		"006_upkeep.sql":   "68c5c40f1834dbb40f982d9b286acee778c587236d9137fa631ef425f12b0c47",
		"007_plans.sql":    "e55414242002d6932bad6e8c41a222871f3f6f6ccb0c75fd20a5071aedc7f989",
		"008_views.sql":    "bdc33f0d3e6882c20d54097d6ce33ebe420a836133ab83e8245d812b148bb6b6",
		"009_reports.sql":  "d62f3aa8f91f8bba1a47d19516927c8503d1f1556ab037eb8064737be5bef364",
		"010_books.sql":    "4dfb47fba09e89da50a7fa1d4effbb647804f5a811c93e9e35e735344a494eae",
	} {
		text, err := migrations.Files.ReadFile(name)
		requireNoError(t, err)
		if actual := fmt.Sprintf("%x", sha256.Sum256(text)); actual != expected {
			t.Errorf("%s has SHA-256 %s, expected %s: restore it, and put the change in a new migration", name, actual, expected)
		}
	}
}

// Only a function or type that is named after its file gets a version, and is retired by later migrations.
func TestEachFunctionFileDefinesOneObject(t *testing.T) {
	paths, err := fs.Glob(migrations.Files, "functions/*.sql")
	requireNoError(t, err)
	definition := regexp.MustCompile(`(?m)^CREATE (?:FUNCTION|TYPE) ration\.(\w+)`)
	for _, filePath := range paths {
		text, err := migrations.Files.ReadFile(filePath)
		requireNoError(t, err)
		expected := strings.TrimSuffix(path.Base(filePath), ".sql")
		if matches := definition.FindAllStringSubmatch(string(text), -1); len(matches) != 1 || matches[0][1] != expected {
			t.Errorf("%s defines %q, expected only ration.%s", filePath, matches, expected)
		}
	}
}
