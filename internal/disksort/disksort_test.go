package disksort_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/ration/ration/internal/disksort"
)

func TestSortsWithAnyBufferSize(t *testing.T) {
	directory := t.TempDir()
	t.Setenv("TMPDIR", directory)
	for _, bufferBytes := range []int{1, 100, 4096, 1 << 20} {
		random := rand.New(rand.NewPCG(1, uint64(bufferBytes)))
		s := disksort.New(bufferBytes)
		var expected, actual [][]byte
		for range 3000 {
			record := make([]byte, random.IntN(200))
			for i := range record {
				record[i] = byte(random.IntN(3))
			}
			if err := s.AddRecord(record); err != nil {
				t.Fatal(err)
			}
			expected = append(expected, record)
		}
		if names, _ := os.ReadDir(directory); len(names) > 0 {
			t.Errorf("a killed process would leave %v", names)
		}
		err := s.ReadSorted(func(record []byte) error {
			actual = append(actual, bytes.Clone(record))
			return nil
		})
		s.Close()
		slices.SortFunc(expected, bytes.Compare)
		if err != nil || !slices.EqualFunc(actual, expected, bytes.Equal) {
			t.Errorf("buffer of %d: got %d records, wrong or out of order; error %v", bufferBytes, len(actual), err)
		}
	}
}

func TestCreatesFileOnlyWhenBufferIsFull(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))
	s := disksort.New(8)
	defer s.Close()
	if err := s.AddRecord([]byte("12345678")); err != nil {
		t.Fatal(err)
	}
	if err := s.AddRecord([]byte("9")); !os.IsNotExist(err) {
		t.Errorf("got %v, expected the directory to be missing", err)
	}
}
