// Package export reads the ledger, which has one row for each reservation or record, in
// order of creation. It builds the same rows as the view ration.ledger, but from a paged
// scan of the history, so that no snapshot stays open.
package export

import (
	"context"
	"fmt"
	"maps"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// Filter selects the rows that are in Selection and have all of Labels.
type Filter struct {
	scan.Selection
	Labels map[string]string
}

// SelectAccount narrows f to the calls whose label, or user, has the value accountID. If f has
// no range, it gets window.
func (f *Filter) SelectAccount(label, accountID string, window store.Span) error {
	if f.Range == (scan.Range{}) {
		f.Range = scan.Range{Since: dbtime.FromStd(window.Start), Until: dbtime.FromStd(window.End)}
	}
	given := f.Labels[label]
	if label == store.ByUser {
		given, f.User = f.User, accountID
	} else {
		labels := map[string]string{}
		maps.Copy(labels, f.Labels)
		labels[label], f.Labels = accountID, labels
	}
	if given != "" && given != accountID {
		return quota.NewInvalidFieldError("account", fmt.Sprintf("differs from the value given for %q, which names the account: give one of them", label))
	}
	return nil
}

// Summary is the totals of an export.
type Summary struct {
	Rows, OpenRows int64
	PrunedBefore   dbtime.Time // zero unless the range starts before it
}

// ReadLedger calls onRow with each row that filter selects, oldest first. It has finished
// with the database by then, so a slow onRow blocks no prune. A row is an encoded
// [rationv1.LedgerRow], which is valid only during the call.
func ReadLedger(ctx context.Context, runner *scan.Runner, filter Filter, onProgress func(scan.Progress) error, onRow func([]byte) error) (summary Summary, err error) {
	job, err := runner.StartJob(ctx, onProgress)
	if err != nil {
		return summary, err
	}
	defer job.Close()
	sorter := scan.NewSorter()
	defer sorter.Close()

	err = job.RunWithLease(func(prunedBefore dbtime.Time) error {
		summary.PrunedBefore = filter.ClipPrunedBefore(prunedBefore)
		return collectRows(job, filter, sorter, &summary)
	})
	if err != nil {
		return summary, err
	}
	err = job.ReadSorted("Writing", sorter, func(d *packed.Decoder) error {
		scan.ReadSortableTime(d)
		d.ReadBytes(int64(len(quota.ID{})))
		return onRow(d.Rest)
	})
	return summary, err
}

// collectRows adds a record to sorter for each selected row: its creation time, its id,
// and its LedgerRow. It counts the rows in summary.
func collectRows(job *scan.Job, filter Filter, sorter *scan.Sorter, summary *Summary) error {
	// Rows created during the scan are left out, because it would find only those with high ids.
	startedAt, err := job.Store.ReadClock(job.Ctx)
	if err != nil {
		return err
	}
	selector := quota.Pause{Labels: filter.Labels}
	applyEvent := func(h *scan.ReservationHistory, e *store.StoredEvent) error {
		h.ApplyEvent(e)
		return scan.CheckDecoded(e)
	}
	addRow := func(h *scan.ReservationHistory) error {
		if !h.IsInLedger() || h.ReservedAt > startedAt || !filter.Contains(h.GetCreatedAt()) || filter.User != "" && filter.User != h.User {
			return nil
		}
		if len(filter.Labels) > 0 && !selector.HasLabels(quota.AddDefaultCaller(h.Charge.GetServedLabels(h.Labels), h.Actor)) {
			return nil
		}
		if summary.Rows++; h.State == quota.Open {
			summary.OpenRows++
		}
		sortKey := append(scan.AppendSortableTime(sorter.NewRecord(), h.GetCreatedAt()), h.ID[:]...)
		row := NewLedgerRow(&h.Reservation)
		labels := row.GetLabels()
		row.Labels = nil
		record, err := proto.MarshalOptions{}.MarshalAppend(sortKey, row)
		if err != nil {
			return err
		}
		return sorter.AddRecord(appendLabels(record, labels))
	}
	return job.ReadHistory("Reading the history", filter.Selection, scan.Visitor{OnEvent: applyEvent, OnEnd: addRow})
}

// appendLabels appends the field LedgerRow.labels to an encoded row. The protobuf library
// encodes a map by reflection, which takes longer than all the other fields.
func appendLabels(row []byte, labels map[string]string) []byte {
	const labelsField, nameField, valueField = 4, 1, 2
	for name, value := range labels {
		entry := protowire.AppendString(protowire.AppendTag(make([]byte, 0, 128), nameField, protowire.BytesType), name)
		entry = protowire.AppendString(protowire.AppendTag(entry, valueField, protowire.BytesType), value)
		row = protowire.AppendBytes(protowire.AppendTag(row, labelsField, protowire.BytesType), entry)
	}
	return row
}
