package report_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

// A token of any model costs 1,000 nano-dollars.
const prices = "\nprices: {'*': {input: 1, output: 1}}"

const unlimitedPolicy = "limits: {all: {unit: usd, window: month, max: unlimited}}" + prices

type labels = map[string]string

// service makes calls that must not fail.
type service struct {
	*rationtest.Service
	t     testing.TB
	quota rationv1.QuotaServiceClient
	admin rationv1.AdminServiceClient
}

func startService(t *testing.T, policyYAML string) service {
	t.Helper()
	t.Parallel()
	s := rationtest.Start(t, policyYAML)
	return service{s, t, s.NewQuotaClient(0), s.NewAdminClient(0)}
}

// mustSucceed is for calls that cannot fail unless the test is broken.
func mustSucceed[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (s service) reserveTokens(user string, tokens int64, l labels) *rationv1.ReserveResponse {
	return mustSucceed(s.quota.Reserve(s.t.Context(), &rationv1.ReserveRequest{User: user, Labels: l, Estimate: &rationv1.Usage{Tokens: tokens}}))
}

func (s service) recordTokens(user string, tokens int64, l labels) {
	mustSucceed(s.quota.Record(s.t.Context(), &rationv1.RecordRequest{User: user, Labels: l, Usage: &rationv1.Usage{Tokens: tokens}}))
}

func (s service) getTop(r *rationv1.TopRequest) *rationv1.TopResponse {
	return mustSucceed(s.admin.Top(s.t.Context(), r))
}

func (s service) getOverview(window string) *rationv1.GetOverviewResponse {
	return mustSucceed(s.admin.GetOverview(s.t.Context(), &rationv1.GetOverviewRequest{Window: window}))
}

func (s service) explainUser(user string) *rationv1.ExplainResponse {
	return mustSucceed(s.admin.Explain(s.t.Context(), &rationv1.ExplainRequest{User: user}))
}

func formatSpend(s *rationv1.Spend) string {
	return fmt.Sprintf("%d|%d|%d", s.GetRequests(), s.GetTokens(), s.GetCostNanousd())
}

func formatSpender(s *rationv1.Spender) string {
	return s.GetBy() + "=" + s.GetValue() + "|" + formatSpend(s.GetSpend())
}

func formatLines[T any](rows []T, format func(T) string) string {
	texts := make([]string, len(rows))
	for i, row := range rows {
		texts[i] = format(row)
	}
	return strings.Join(texts, "\n")
}

func assertLines(t testing.TB, description, actual string, expected ...string) {
	t.Helper()
	if actual != strings.Join(expected, "\n") {
		t.Errorf("%s\ngot:\n%s\nexpected:\n%s", description, actual, strings.Join(expected, "\n"))
	}
}
