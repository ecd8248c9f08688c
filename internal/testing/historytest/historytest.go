// Package historytest has the fixtures that the tests of audit, export, retention and
// simulation share: calls that write history, and clients of the four RPCs that read it.
package historytest

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/audit"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

// DayAndCreditPolicy has one calendar limit and one lifetime limit, both high.
const DayAndCreditPolicy = `
limits:
  day: {per: user, unit: tokens, window: day, max: 100000}
  credit: {per: user, unit: usd, window: lifetime, max: 100}
prices: {"*": {input: 1, output: 1}}
`

// NextMidnight is the end of the day on which every test starts.
var NextMidnight = rationtest.StartTime.Add(12 * time.Hour)

// RunTests is [pgtest.Main] with a sort buffer so small that the tests' sorts use the disk.
func RunTests(m *testing.M) int {
	scan.SortBufferBytes = 16 << 10
	return pgtest.Main(m)
}

// RequireNoError ends the test if err is not nil.
func RequireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// NewUsage returns a usage of tokenCount tokens.
func NewUsage(tokenCount int64) quota.Usage { return quota.Usage{Unsplit: tokenCount} }

// SendCall sends a call that must be granted, and returns its id.
func SendCall(t *testing.T, s *rationtest.Service, call quota.Call) quota.ID {
	t.Helper()
	call.HasUsage = true
	result, err := s.Replicas[0].GetEngine().Do(t.Context(), &call)
	if err != nil || result.Denial != nil {
		t.Fatalf("%v: %v, %v", call.Op, result, err)
	}
	return call.ID
}

// SpendTokens reserves and settles tokenCount tokens.
func SpendTokens(t *testing.T, s *rationtest.Service, user string, tokenCount int64) quota.ID {
	t.Helper()
	id := SendCall(t, s, quota.Call{Op: quota.Reserve, User: user, Usage: NewUsage(tokenCount)})
	return SendCall(t, s, quota.Call{Op: quota.Settle, ID: id, Usage: NewUsage(tokenCount)})
}

// ReceiveAll reads a stream to its end. Its parameters are the results of starting the RPC.
func ReceiveAll[Response any](stream grpc.ServerStreamingClient[Response], err error) (responses []*Response, _ error) {
	for err == nil {
		var r *Response
		if r, err = stream.Recv(); err == nil {
			responses = append(responses, r)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return responses, err
}

// RunAudit calls the Audit RPC, and returns the responses that report drift or damage.
func RunAudit(t *testing.T, s *rationtest.Service) (findings []*rationv1.AuditResponse, summary *rationv1.AuditSummary) {
	t.Helper()
	responses, err := ReceiveAll(s.NewAdminClient(0).Audit(t.Context(), &rationv1.AuditRequest{}))
	RequireNoError(t, err)
	for _, r := range responses {
		if r.GetDrift() != nil || r.GetDamage() != nil {
			findings = append(findings, r)
		}
	}
	return findings, responses[len(responses)-1].GetSummary()
}

// AssertAuditPasses ends the test if an audit has a finding.
func AssertAuditPasses(t *testing.T, s *rationtest.Service) *rationv1.AuditSummary {
	t.Helper()
	findings, summary := RunAudit(t, s)
	if len(findings) > 0 {
		t.Fatalf("at %v the audit's summary is %v, and its first findings are %v", s.Now(), summary, findings[:min(3, len(findings))])
	}
	return summary
}

// FormatFindings returns one line for each of the findings.
func FormatFindings(findings []*rationv1.AuditResponse) (text string) {
	for _, f := range findings {
		d := f.GetDrift()
		if d == nil {
			text += fmt.Sprintf("%d: %s\n", f.GetDamage().GetStep(), f.GetDamage().GetProblem())
			continue
		}
		text += fmt.Sprintf("%s %s %s %d %d", d.GetLimit(), d.GetSubject(), d.GetFigure(), d.GetStored(), d.GetExpected())
		if d.GetMissing() {
			text += " missing"
		} else if d.GetLapsesAt() != nil {
			text += " in a slot"
		}
		text += "\n"
	}
	return text
}

// RunPrune calls the Prune RPC.
func RunPrune(t *testing.T, s *rationtest.Service, before time.Time, dryRun bool) *rationv1.PruneSummary {
	t.Helper()
	responses, err := ReceiveAll(s.NewAdminClient(0).Prune(t.Context(), &rationv1.PruneRequest{Before: timestamppb.New(before), DryRun: dryRun}))
	RequireNoError(t, err)
	return responses[len(responses)-1].GetSummary()
}

// RunExport calls the Export RPC.
func RunExport(t *testing.T, s *rationtest.Service, request *rationv1.ExportRequest) (rows []*rationv1.LedgerRow, summary *rationv1.ExportSummary) {
	t.Helper()
	responses, err := ReceiveAll(s.NewAdminClient(0).Export(t.Context(), request))
	RequireNoError(t, err)
	for _, r := range responses {
		rows = append(rows, r.GetRows().GetRows()...)
	}
	return rows, responses[len(responses)-1].GetSummary()
}

// RunSimulation calls the SimulatePolicy RPC.
func RunSimulation(t *testing.T, s *rationtest.Service, yaml string, timeRange *rationv1.TimeRange) *rationv1.Simulation {
	t.Helper()
	responses, err := ReceiveAll(s.NewAdminClient(0).SimulatePolicy(t.Context(), &rationv1.SimulatePolicyRequest{Yaml: yaml, Range: timeRange}))
	RequireNoError(t, err)
	return responses[len(responses)-1].GetSummary()
}

// FormatSimulation returns "calls/users" for all, refused and failed calls, and then
// "limit=calls/users:top user" for each limit that refused one.
func FormatSimulation(s *rationv1.Simulation) string {
	formatCount := func(r *rationv1.Refused) string { return fmt.Sprintf("%d/%d", r.GetCalls(), r.GetUsers()) }
	parts := []string{fmt.Sprintf("%d/%d", s.GetCalls(), s.GetUsers()), formatCount(s.GetRefused()), formatCount(s.GetFailed())}
	for _, l := range s.GetLimits() {
		if r := l.GetRefused(); r.GetCalls() > 0 {
			parts = append(parts, fmt.Sprintf("%s=%s:%s", l.GetLimit(), formatCount(r), r.GetTopUsers()[0].GetUser()))
		}
	}
	return strings.Join(parts, " ")
}

// IgnoreProgress is a progress callback that does nothing.
func IgnoreProgress(scan.Progress) error { return nil }

// NewStageHook returns a progress callback that calls hook once, when a job reaches stage.
func NewStageHook(stage string, hook func()) func(scan.Progress) error {
	return func(p scan.Progress) error {
		if p.Stage == stage && hook != nil {
			hook()
			hook = nil
		}
		return nil
	}
}

// NewStrictObserver returns an observer that fails the test at any finding.
func NewStrictObserver(t *testing.T, onProgress func(scan.Progress) error) audit.Observer {
	return audit.Observer{
		OnProgress: onProgress,
		OnDamage:   func(d audit.Damage) error { t.Errorf("unexpected damage: %+v", d); return nil },
		OnDrift:    func(d audit.Drift) error { t.Errorf("unexpected drift: %+v", d); return nil },
	}
}
