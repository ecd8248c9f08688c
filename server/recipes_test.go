package server_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// recipeChecks maps each heading of docs/recipes.md to a test of that recipe's claims.
var recipeChecks = map[string]func(s *scenario, policyYAML string){
	"Free and paid plans":              checkPlansRecipe,
	"A smaller anonymous allowance":    checkAnonymousRecipe,
	"An expensive feature":             checkFeatureRecipe,
	"A rate limit beside a quota":      checkRateRecipe,
	"A cap per request":                checkCapRecipe,
	"An organisation's monthly budget": checkBudgetRecipe,
	"A budget divided among regions":   checkRegionsRecipe,
	"Prepaid credit":                   checkCreditRecipe,
	"Trying a limit in shadow first":   checkShadowRecipe,
}

func TestRecipes(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/recipes.md")
	if err != nil {
		t.Fatal(err)
	}
	recipes := regexp.MustCompile("(?s)\n## (.*?)\n.*?```yaml\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	if len(recipes) != len(recipeChecks) {
		t.Errorf("the page has %d recipes, and there are checks for %d", len(recipes), len(recipeChecks))
	}
	for _, recipe := range recipes {
		heading, policyYAML := recipe[1], recipe[2]
		t.Run(heading, func(t *testing.T) {
			if recipeChecks[heading] == nil {
				t.Fatal("this recipe has no check")
			}
			recipeChecks[heading](newScenario(t, policyYAML), policyYAML)
		})
	}
}

func checkPlansRecipe(s *scenario, _ string) {
	ada := newRequest("ada").withTokens(50_000)
	s.assertReserveFails(ada, codes.InvalidArgument, "plan")
	s.reserveAndSettle(1, ada.withLabels("plan", "free"))
	s.assertExhausted(ada.withLabels("plan", "free"), "daily-tokens")
	s.reserveAndSettle(1, ada.withLabels("plan", "pro").withTokens(1_950_000))
	s.assertExhausted(ada.withLabels("plan", "pro"), "daily-tokens")
	s.reserveAndSettle(1, ada.withLabels("plan", "staff").withTokens(1e9))
	s.assertUsed(ada.withLabels("plan", "staff"), "daily-tokens", 1_002_000_000)
}

func checkAnonymousRecipe(s *scenario, _ string) {
	newVisitorRequest := func(n int) testRequest { return newRequest(fmt.Sprint("visitor-", n)).withLabels("plan", "anonymous") }
	for n := range 33 {
		s.reserveAndSettle(3, newVisitorRequest(n))
	}
	s.assertExhausted(newVisitorRequest(0), "daily-questions")
	s.reserveAndSettle(1, newVisitorRequest(33))
	s.assertDenialMessage(s.assertExhausted(newVisitorRequest(34), "all-anonymous"), "This service has reached its usage limit. Try again in 1 hour.", time.Hour)
	s.reserveAndSettle(4, newRequest("ada").withLabels("plan", "free"))
}

func checkFeatureRecipe(s *scenario, _ string) {
	ada := newRequest("ada")
	s.reserveAndSettle(5, ada.withLabels("feature", "image"))
	s.assertExhausted(ada.withLabels("feature", "image"), "images")
	s.reserveAndSettle(1, ada.withLabels("feature", "search"))
	s.reserveAndSettle(1, ada.withLabels("feature", "export"))
	s.assertExhausted(ada.withLabels("feature", "export"), "daily-credits")
	s.assertUsed(ada, "daily-credits", 515)
}

func checkRateRecipe(s *scenario, _ string) {
	ada := newRequest("ada")
	s.reserveAndSettle(5, ada)
	denial := s.assertDenied(ada, "rate", rationv1.Reason_REASON_RATE_LIMITED)
	s.assertDenialMessage(denial, "Too many requests too quickly. Try again in 6 seconds.", 6*time.Second)
	s.assertRetryAfterIsExact(ada, denial)
	s.assertUsed(ada, "daily-questions", 6)
}

func checkCapRecipe(s *scenario, _ string) {
	long := newRequest("ada").withEstimate(client.Usage{InputTokens: 6000, OutputTokens: 4000})
	denial := s.assertDenied(long, "request-size", rationv1.Reason_REASON_NEVER_FITS)
	if denial.OutputTokensThatFit != 2000 {
		s.t.Errorf("%d output tokens fit, expected 2000", denial.OutputTokensThatFit)
	}
	s.reserveAndSettle(2, long.withEstimate(client.Usage{InputTokens: 6000, OutputTokens: denial.OutputTokensThatFit}))
	s.reserveAndSettle(1, long.withLabels("plan", "pro"))
}

func checkBudgetRecipe(s *scenario, _ string) {
	checkBudgetRecipeInWebApp(s)
	newMemberRequest := func(org string, n int) testRequest {
		return newRequest(fmt.Sprint("member-", n)).withLabels("org", org, "model", "large").
			withEstimate(client.Usage{OutputTokens: 6_000_000}) // $90
	}
	s.reserveAndSettle(1, newMemberRequest("acme", 0))
	s.assertExhausted(newMemberRequest("acme", 0), "member-budget")
	for n := range 4 {
		s.reserveAndSettle(1, newMemberRequest("acme", n+1))
	}
	s.reserveAndSettle(1, newMemberRequest("other", 0))
	s.assertRetryAfterIsExact(newMemberRequest("acme", 5), s.assertExhausted(newMemberRequest("acme", 5), "org-budget"))
	if now := s.Now().Format(time.RFC3339); now != "2026-03-15T04:00:00Z" {
		s.t.Errorf("the budget was reset at %s, expected midnight on the 15th in New York", now)
	}
}

func checkRegionsRecipe(s *scenario, _ string) {
	newRegionRequest := func(region string) testRequest {
		return newRequest("ada").withLabels("region", region, "model", "large").withEstimate(client.Usage{OutputTokens: 6_000_000}) // $90
	}
	s.assertReserveFails(newRegionRequest(""), codes.InvalidArgument, "region")
	s.reserveAndSettle(7, newRegionRequest("us"))
	s.assertExhausted(newRegionRequest("us"), "us-budget")
	s.reserveAndSettle(3, newRegionRequest("eu"))
	s.assertExhausted(newRegionRequest("eu"), "region-budget")
	s.reserveAndSettle(1, newRegionRequest("asia"))
	s.assertRetryAfterIsExact(newRegionRequest("asia"), s.assertExhausted(newRegionRequest("asia"), "total-budget"))
}

// checkBudgetRecipeInWebApp uses an Identify that names no model, since only
// Transport knows it.
func checkBudgetRecipeInWebApp(s *scenario) {
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"usage":{"prompt_tokens":1000000,"completion_tokens":0}}`)
	}))
	defer provider.Close()
	quota := s.NewClient(0)
	metered := &http.Client{Transport: quotahttp.Transport(quota, provider.Client().Transport)}
	callModel := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		request, err := http.NewRequestWithContext(r.Context(), http.MethodPost, provider.URL+"/v1/chat/completions", strings.NewReader(`{"model":"large"}`))
		s.requireNoError(err)
		response, err := metered.Do(request)
		s.requireNoError(err)
		response.Body.Close()
		quotahttp.Report(r.Context(), client.Usage{CostNanoUSD: new(int64(1e9))})
		s.requireNoError(quotahttp.CheckQuota(r.Context()))
	})
	identify := func(*http.Request) (client.Request, error) {
		return client.Request{User: "ada", Labels: map[string]string{"org": "initech"}}, nil
	}
	for _, handler := range []http.Handler{quotahttp.Middleware(quota, identify)(callModel), quotahttp.StatusHandler(quota, identify)} {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/", nil))
		if used := response.Header().Get("X-Quota-Used"); response.Code != http.StatusOK || used != "4" {
			s.t.Errorf("got status %d and X-Quota-Used %q, expected 200 and 4 dollars", response.Code, used)
		}
	}

	ada := newRequest("ada").withLabels("org", "initech")
	s.assertReserveFails(ada.withTokens(1), codes.InvalidArgument, "model")
	s.assertReserveFails(ada.withEstimate(client.Usage{CostNanoUSD: new(int64(1))}), codes.InvalidArgument, "model")
	s.assertReserveFails(newRequest("ada").withEstimate(client.Usage{Estimated: true}), codes.InvalidArgument, "org")
}

func checkCreditRecipe(s *scenario, _ string) {
	ada := newRequest("ada").withLabels("model", "painter").withEstimate(client.Usage{Estimated: true})
	s.reserveAndSettle(25, ada)
	s.AdvanceClock(400 * 24 * time.Hour)
	s.assertDenialMessage(s.assertExhausted(ada, "credit"), "Credit limit reached ($1.00/$1.00).", 0)
	for range 2 {
		_, err := s.NewAdminClient(0).Grant(s.t.Context(), &rationv1.GrantRequest{
			Counter: &rationv1.Counter{Limit: "credit", User: "ada"}, Amount: 20e9, RequestId: "payment-1042",
		})
		s.requireNoError(err)
	}
	s.reserveAndSettle(1, ada)
	s.AssertRows("SELECT used, max FROM ration.usage", "1.04|21")
}

func checkShadowRecipe(s *scenario, policyYAML string) {
	ada := newRequest("ada").withTokens(15_000)
	s.reserveAndSettle(2, ada)
	const denials = "SELECT user_id, limit_name, shadow, count FROM ration.denials"
	s.WaitUntil("the denial is logged", func() bool { return s.Query(denials) != "" })
	s.AssertRows(denials, "ada|hourly-tokens|t|1")

	s.ApplyPolicy(strings.Replace(policyYAML, ", shadow: true", "", 1))
	s.assertDenialMessage(s.assertExhausted(ada, "hourly-tokens"), "Hourly limit reached (30,000/20,000 tokens). Try again in 1 hour.", time.Hour)
}
