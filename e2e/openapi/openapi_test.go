// Package openapi_test validates /openapi.json, and responses against it, with kin-openapi.
package openapi_test

import (
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startServer(t *testing.T) (baseURL string, doc *openapi3.T) {
	s := rationtest.Start(t, "limits: {credit: {per: user, unit: usd, window: day, max: 1.50}}")
	baseURL = "http://" + s.Replicas[0].GetHTTPAddr()
	response, err := http.Get(baseURL + "/openapi.json")
	requireNoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	requireNoError(t, err)
	doc, err = openapi3.NewLoader().LoadFromData(text)
	requireNoError(t, err)
	requireNoError(t, doc.Validate(t.Context()))
	return baseURL, doc
}

func TestEveryRPCIsDescribed(t *testing.T) {
	_, doc := startServer(t)
	quota, admin := rationv1.QuotaService_ServiceDesc, rationv1.AdminService_ServiceDesc
	if actual, expected := doc.Paths.Len(), len(quota.Methods)+len(admin.Methods)+len(admin.Streams); actual != expected {
		t.Errorf("%d paths for %d RPCs", actual, expected)
	}
	for actual, expected := range map[string]string{
		doc.Paths.Value("/v1/admin/apply_policy").Post.Description:                          "ApplyPolicy stores a policy",
		doc.Components.Schemas["ReserveRequest"].Value.Properties["user"].Value.Description: "Whose call it is",
		doc.Components.Schemas["Reason"].Value.Description:                                  "`REASON_PAUSED`: An operator",
	} {
		if !strings.Contains(actual, expected) {
			t.Errorf("%q lacks the proto's comment %q", actual, expected)
		}
	}
}

// The plugin that writes the document and the server each derive the paths from the RPCs' names.
func TestEveryDescribedPathIsServed(t *testing.T) {
	baseURL, doc := startServer(t)
	for path := range doc.Paths.Map() {
		response, err := http.Get(baseURL + path)
		requireNoError(t, err)
		response.Body.Close()
		if response.StatusCode != http.StatusMethodNotAllowed {
			t.Errorf("GET %s: status %d, expected 405", path, response.StatusCode)
		}
	}
}

func TestResponsesAreAsDescribed(t *testing.T) {
	baseURL, doc := startServer(t)
	const oneDollarRequest = `{"user": "ann", "estimate": {"cost_nanousd": 1000000000}}`
	for _, call := range []struct {
		path, body string
		status     int
	}{
		{"/v1/reserve", oneDollarRequest, 200},
		{"/v1/reserve", oneDollarRequest, 429},
		{"/v1/status", `{"user": "ann"}`, 200},
		{"/v1/settle", `{}`, 400},
		{"/v1/admin/pause", `{"selector": {"user": "ann"}}`, 200},
		{"/v1/admin/get_policy", `{}`, 200},
		{"/v1/reserve", oneDollarRequest, 503},
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, baseURL+call.path, strings.NewReader(call.body))
		requireNoError(t, err)
		request.Header.Set("Authorization", "Bearer "+rationtest.AdminKey)
		response, err := http.DefaultClient.Do(request)
		requireNoError(t, err)
		route := &routers.Route{Spec: doc, Operation: doc.Paths.Value(call.path).Post}
		err = openapi3filter.ValidateResponse(t.Context(), &openapi3filter.ResponseValidationInput{
			RequestValidationInput: &openapi3filter.RequestValidationInput{Request: request, Route: route},
			Status:                 response.StatusCode, Header: response.Header, Body: response.Body,
		})
		response.Body.Close()
		if err != nil || response.StatusCode != call.status {
			t.Errorf("%s: status %d, expected %d: %v", call.path, response.StatusCode, call.status, err)
		}
	}
}
