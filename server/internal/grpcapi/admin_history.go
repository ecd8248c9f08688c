package grpcapi

import (
	"cmp"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/audit"
	"github.com/ration/ration/internal/export"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/retention"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/simulation"
)

// This file has the RPCs that scan the history. Each streams its progress and its
// findings, and ends with a summary.

func (a *Admin) Audit(r *rationv1.AuditRequest, stream rationv1.AdminService_AuditServer) (err error) {
	observer := audit.Observer{
		OnProgress: func(p scan.Progress) error {
			return stream.Send(&rationv1.AuditResponse{Event: &rationv1.AuditResponse_Progress{Progress: newProgress(p)}})
		},
		OnDamage: func(d audit.Damage) error {
			damage := &rationv1.Damage{ReservationId: d.ID.String(), Step: d.Sequence, Problem: d.Problem}
			return stream.Send(&rationv1.AuditResponse{Event: &rationv1.AuditResponse_Damage{Damage: damage}})
		},
		OnDrift: func(d audit.Drift) error {
			return stream.Send(&rationv1.AuditResponse{Event: &rationv1.AuditResponse_Drift{Drift: newDrift(&d)}})
		},
	}
	var totals audit.Summary
	if ctx := stream.Context(); r.GetRepair() {
		totals, err = audit.RepairCounters(ctx, a.jobs, getActor(ctx), observer)
	} else {
		totals, err = audit.CheckCounters(ctx, a.jobs, observer)
	}
	if err != nil {
		return toStreamStatus(stream, err)
	}
	return stream.Send(&rationv1.AuditResponse{Event: &rationv1.AuditResponse_Summary{Summary: &rationv1.AuditSummary{
		Counters: totals.Counters, Steps: totals.Events, Drifted: totals.Drifted, Damaged: totals.Damaged, Repaired: totals.Repaired,
	}}})
}

func newDrift(d *audit.Drift) *rationv1.Drift {
	return &rationv1.Drift{
		Limit: d.Limit, WindowStart: newTimestamp(d.WindowStart), LapsesAt: newTimestamp(d.Slot),
		Credit: strings.ToValidUTF8(d.Credit, "\uFFFD"),
		Figure: d.Figure, Unit: d.Unit.String(), Stored: d.Stored, Expected: d.Expected, Missing: d.IsMissing, Repaired: d.IsRepaired,
		Subject: strings.ToValidUTF8(d.Subject, "\uFFFD"), // It may come from a damaged event.
	}
}

func (a *Admin) Prune(r *rationv1.PruneRequest, stream rationv1.AdminService_PruneServer) error {
	before, err := parseTime("before", r.GetBefore())
	if err != nil {
		return toStatus(err)
	}
	options := retention.Options{Before: before, DryRun: r.GetDryRun(), Actor: getActor(stream.Context())}
	pruned, err := retention.Prune(stream.Context(), a.jobs, options, func(p scan.Progress) error {
		return stream.Send(&rationv1.PruneResponse{Event: &rationv1.PruneResponse_Progress{Progress: newProgress(p)}})
	})
	if err != nil {
		return toStreamStatus(stream, err)
	}
	return stream.Send(&rationv1.PruneResponse{Event: &rationv1.PruneResponse_Summary{Summary: &rationv1.PruneSummary{
		Before: newTimestamp(pruned.Before), Reservations: pruned.Reservations, Counters: pruned.Counters,
		OtherRows: pruned.OtherRows, KeptDamaged: pruned.KeptDamaged,
	}}})
}

// exportMessageBytes is the size at which a message of rows is sent, far below gRPC's default limit of 4 MiB.
const exportMessageBytes = 128 << 10

// rowsFieldNumber is that of LedgerRows.rows.
const rowsFieldNumber = 1

func (a *Admin) Export(r *rationv1.ExportRequest, stream rationv1.AdminService_ExportServer) error {
	timeRange, err := parseRange(r.GetRange())
	if err = cmp.Or(err, checkBounds(r)); err != nil {
		return toStatus(err)
	}
	filter := export.Filter{Range: timeRange, User: r.GetUser(), Labels: r.GetLabels()}
	if r.GetAccount() != "" {
		window, err := a.reporter.FindAccountWindow(stream.Context(), r.GetAccount(), "", 0)
		if err == nil {
			err = filter.SelectAccount(window.Label, r.GetAccount(), window.Span)
		}
		if err != nil {
			return toStatus(err)
		}
	}
	// The rows arrive encoded. As unknown fields they are sent as they are, and the receiver decodes them as rows.
	var rows []byte
	flushRows := func() error {
		message := new(rationv1.LedgerRows)
		message.ProtoReflect().SetUnknown(rows)
		rows = make([]byte, 0, cap(rows))
		return stream.Send(&rationv1.ExportResponse{Event: &rationv1.ExportResponse_Rows{Rows: message}})
	}
	sendProgress := func(p scan.Progress) error {
		return stream.Send(&rationv1.ExportResponse{Event: &rationv1.ExportResponse_Progress{Progress: newProgress(p)}})
	}
	totals, err := export.ReadLedger(stream.Context(), a.jobs, filter, sendProgress, func(row []byte) error {
		rows = protowire.AppendBytes(protowire.AppendTag(rows, rowsFieldNumber, protowire.BytesType), row)
		if len(rows) < exportMessageBytes {
			return nil
		}
		return flushRows()
	})
	if err == nil && len(rows) > 0 {
		err = flushRows()
	}
	if err != nil {
		return toStreamStatus(stream, err)
	}
	summary := &rationv1.ExportSummary{
		Rows: totals.Rows, OpenRows: totals.OpenRows, PrunedBefore: newTimestamp(totals.PrunedBefore),
		Range: &rationv1.TimeRange{Since: newTimestamp(filter.Since), Until: newTimestamp(filter.Until)},
	}
	return stream.Send(&rationv1.ExportResponse{Event: &rationv1.ExportResponse_Summary{Summary: summary}})
}

func (a *Admin) SimulatePolicy(r *rationv1.SimulatePolicyRequest, stream rationv1.AdminService_SimulatePolicyServer) error {
	p, err := policy.Parse("", []byte(r.GetYaml()))
	if err != nil {
		return toPolicyStatus(r.GetFilename(), err)
	}
	timeRange, err := parseRange(r.GetRange())
	if err != nil {
		return toStatus(err)
	}
	s, err := simulation.SimulatePolicy(stream.Context(), a.jobs, p, timeRange, func(p scan.Progress) error {
		return stream.Send(&rationv1.SimulatePolicyResponse{Event: &rationv1.SimulatePolicyResponse_Progress{Progress: newProgress(p)}})
	})
	if err != nil {
		return toStreamStatus(stream, err)
	}
	summary := &rationv1.Simulation{
		Calls: s.All.Calls, Users: s.All.Users, Refused: newRefused(s.Refused), Failed: newRefused(s.Failed),
		FirstFailure: s.FirstFailure, PrunedBefore: newTimestamp(s.PrunedBefore),
	}
	for i, l := range p.Limits {
		summary.Limits = append(summary.Limits, &rationv1.RefusedByLimit{Limit: l.Name, Shadow: l.Shadow, Refused: newRefused(s.ByLimit[i])})
	}
	return stream.Send(&rationv1.SimulatePolicyResponse{Event: &rationv1.SimulatePolicyResponse_Summary{Summary: summary}})
}

func newRefused(t simulation.CallCount) *rationv1.Refused {
	refused := &rationv1.Refused{Calls: t.Calls, Users: t.Users}
	for _, u := range t.TopUsers {
		refused.TopUsers = append(refused.TopUsers, &rationv1.RefusedUser{User: u.User, Calls: u.Calls})
	}
	return refused
}

func newProgress(p scan.Progress) *rationv1.Progress {
	return &rationv1.Progress{Stage: p.Stage, Done: p.Done, Total: p.Total}
}

func parseRange(r *rationv1.TimeRange) (timeRange scan.Range, err error) {
	if timeRange.Since, err = parseTime("range.since", r.GetSince()); err != nil {
		return timeRange, err
	}
	if timeRange.Until, err = parseTime("range.until", r.GetUntil()); err != nil {
		return timeRange, err
	}
	if timeRange.Until != 0 && timeRange.Until <= timeRange.Since {
		return timeRange, quota.NewInvalidFieldError("range.until", "must be after range.since: a range does not include its end")
	}
	return timeRange, nil
}

// toStreamStatus is toStatus, except that it reports the end of the stream's context instead of
// the failure of Send that this causes.
func toStreamStatus(stream grpc.ServerStream, err error) error {
	return toStatus(cmp.Or(stream.Context().Err(), err))
}
