package scan_test

import (
	"os"
	"testing"

	"github.com/ration/ration/internal/testing/historytest"
)

func TestMain(m *testing.M) { os.Exit(historytest.RunTests(m)) }
