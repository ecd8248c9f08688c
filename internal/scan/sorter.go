package scan

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/disksort"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/quota"
)

// SortBufferBytes is the memory that one [Sorter] uses. Tests lower it to exercise the disk.
var SortBufferBytes = 16 << 20

// Sorter orders records of package packed by their bytes. That brings records with equal
// leading fields together. To order a time by value, use [AppendSortableTime].
type Sorter struct {
	sorter *disksort.Sorter
	buffer []byte
}

// NewSorter returns an empty sorter, which the caller must close.
func NewSorter() *Sorter { return &Sorter{sorter: disksort.New(SortBufferBytes)} }

// Close frees the sorter's disk space.
func (s *Sorter) Close() { s.sorter.Close() }

// NewRecord returns an empty slice to append fields to. It is valid until the next call.
func (s *Sorter) NewRecord() []byte { return s.buffer[:0] }

// AddRecord adds a copy of record, and reuses its memory for [Sorter.NewRecord].
func (s *Sorter) AddRecord(record []byte) error {
	s.buffer = record
	return wrapDiskError(s.sorter.AddRecord(record))
}

// readRecords calls onRecord with each record, in order.
func (s *Sorter) readRecords(onRecord func(*packed.Decoder) error) (err error) {
	var decoder packed.Decoder
	diskErr := s.sorter.ReadSorted(func(record []byte) error {
		decoder.Rest = record
		err = onRecord(&decoder)
		return err
	})
	return cmp.Or(err, wrapDiskError(cmp.Or(diskErr, decoder.Err)))
}

// ReadSorted runs a stage of j that calls onRecord with each record of s, in order.
func (j *Job) ReadSorted(stage string, s *Sorter, onRecord func(*packed.Decoder) error) error {
	if err := j.BeginStage(stage, s.sorter.CountRecords()); err != nil {
		return err
	}
	return s.readRecords(func(d *packed.Decoder) error {
		if err := onRecord(d); err != nil {
			return err
		}
		return j.CountRow()
	})
}

// DecodeSorted is [Job.ReadSorted] for records that take time to decode. It calls decode in
// another goroutine. The argument of onValue is valid only during the call.
func DecodeSorted[Value any](j *Job, stage string, s *Sorter, decode func(*packed.Decoder) Value, onValue func(*Value) error) error {
	if err := j.BeginStage(stage, s.sorter.CountRecords()); err != nil {
		return err
	}
	const valuesPerPage = 1000
	return RunPipeline(j.Ctx, func(_ context.Context, send SendFunc[[]Value]) error {
		var page []Value
		err := s.readRecords(func(d *packed.Decoder) (err error) {
			if page = append(page, decode(d)); len(page) == valuesPerPage {
				page, err = send(page)
				page = page[:0]
			}
			return err
		})
		if err == nil {
			_, err = send(page)
		}
		return err
	}, func(page []Value) error {
		for i := range page {
			if err := onValue(&page[i]); err != nil {
				return err
			}
		}
		return j.CountRows(int64(len(page)))
	})
}

func wrapDiskError(err error) error {
	if err == nil {
		return nil
	}
	return &quota.Error{
		Code: quota.Precondition, Reason: "NO_SCRATCH_SPACE",
		Message: "the server cannot sort on its disk: " + err.Error() + ": set its TMPDIR to a writable directory with free space",
	}
}

// AppendSortableTime appends t so that the bytes of earlier times sort first.
func AppendSortableTime(record []byte, t dbtime.Time) []byte {
	return binary.BigEndian.AppendUint64(record, uint64(t)^1<<63)
}

// ReadSortableTime reads a value of [AppendSortableTime].
func ReadSortableTime(d *packed.Decoder) dbtime.Time {
	return dbtime.Time(binary.BigEndian.Uint64(d.ReadBytes(8)) ^ 1<<63)
}
