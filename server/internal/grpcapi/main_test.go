package grpcapi_test

import (
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

const adminPolicy = `limits:
  daily: {per: user, unit: requests, window: day, max: 1, plans: {pro: 100}}
  total: {unit: tokens, window: month, max: 1000}
  slots: {per: tenant, unit: requests, window: in-flight, max: 50}
`

var aliceDailyCounter = &rationv1.Counter{Limit: "daily", User: "alice"}

// operator makes changes through one replica, and sees their effect on another.
type operator struct {
	*rationtest.Service
	t      *testing.T
	admin  rationv1.AdminServiceClient
	caller rationv1.QuotaServiceClient
}

func startOperator(t *testing.T, policyYAML string) operator {
	t.Helper()
	t.Parallel()
	s := rationtest.Start(t, policyYAML)
	return operator{s, t, s.NewAdminClient(0), s.NewQuotaClient(s.AddReplica())}
}

// requireSuccess returns the response of a call that must not fail.
func requireSuccess[Response any](response Response, err error) Response {
	if err != nil {
		panic(err)
	}
	return response
}

func getError[Response any](_ Response, err error) error { return err }

const granted = rationv1.Reason_REASON_UNSPECIFIED

// assertReserves calls Reserve once for each expected reason, and returns the last response.
func (o operator) assertReserves(user string, labels map[string]string, expected ...rationv1.Reason) (response *rationv1.ReserveResponse) {
	o.t.Helper()
	for i, reason := range expected {
		response = requireSuccess(o.caller.Reserve(o.t.Context(), &rationv1.ReserveRequest{User: user, Labels: labels, Estimate: &rationv1.Usage{Tokens: 1}}))
		if response.GetDenial().GetReason() != reason {
			o.t.Fatalf("call %d of %s: got %v, expected %v", i+1, user, response, reason)
		}
	}
	return response
}

func (o operator) assertStatus(err error, code codes.Code, substring string) {
	o.t.Helper()
	if status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), substring) {
		o.t.Errorf("got %v, expected %v with %q", err, code, substring)
	}
}

func (o operator) assertAdminEvents(expected ...string) {
	o.t.Helper()
	o.AssertRows("SELECT kind, actor, count(*) FROM ration.events WHERE reservation_id IS NULL GROUP BY 1, 2 ORDER BY 1", expected...)
}
