package httpapi_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }

const threePerDayPolicy = `
limits:
  questions: {per: user, unit: requests, window: day, max: 3}
  everyone: {unit: requests, window: day, max: 7777}
`

// testClient is a client of one server, with one key.
type testClient struct {
	t      *testing.T
	client *http.Client
	url    string
	key    string
}

func newCallerClient(t *testing.T, s *rationtest.Service) testClient {
	return newClient(t, "http://"+s.Replicas[0].GetHTTPAddr()).withKey(rationtest.CallerKey)
}

func newClient(t *testing.T, url string) testClient {
	client := &http.Client{Transport: new(http.Transport)}
	t.Cleanup(client.CloseIdleConnections)
	return testClient{t: t, client: client, url: url}
}

func (c testClient) withKey(key string) testClient {
	c.key = key
	return c
}

func (c testClient) get(path string, headers ...string) testResponse {
	c.t.Helper()
	return c.send(http.MethodGet, path, nil, headers...)
}

func (c testClient) post(path, body string, headers ...string) testResponse {
	c.t.Helper()
	return c.send(http.MethodPost, path, strings.NewReader(body), headers...)
}

// send takes headers as "name: value".
func (c testClient) send(method, path string, body io.Reader, headers ...string) testResponse {
	c.t.Helper()
	request, err := http.NewRequestWithContext(c.t.Context(), method, c.url+path, body)
	if err != nil {
		c.t.Fatal(err)
	}
	if c.key != "" {
		request.Header.Set("Authorization", "Bearer "+c.key)
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	request.Host = request.Header.Get("Host")
	response, err := c.client.Do(request)
	if err != nil {
		c.t.Fatal(err)
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		c.t.Fatal(err)
	}
	return testResponse{c.t, response.StatusCode, response.Header, string(text)}
}

type testResponse struct {
	t      *testing.T
	status int
	header http.Header
	body   string
}

// getField formats the value at a path such as "limits.0.used"; "absent" if there is none.
func (r testResponse) getField(path string) string {
	r.t.Helper()
	var value any
	if err := json.Unmarshal([]byte(r.body), &value); err != nil {
		r.t.Fatalf("%v in %s", err, r.body)
	}
	for segment := range strings.SplitSeq(path, ".") {
		members, _ := value.(map[string]any)
		if list, ok := value.([]any); ok {
			members = map[string]any{}
			for i, item := range list {
				members[fmt.Sprint(i)] = item
			}
		}
		var found bool
		if value, found = members[segment]; !found {
			return "absent"
		}
	}
	return fmt.Sprint(value)
}

// assertStatus checks the status, fields given as "path=value" and headers as "name: value".
func (r testResponse) assertStatus(status int, expectations ...string) testResponse {
	r.t.Helper()
	if r.status != status {
		r.t.Fatalf("status %d, expected %d: %s", r.status, status, r.body)
	}
	for _, expectation := range expectations {
		name, expected, isHeader := strings.Cut(expectation, ": ")
		actual := r.header.Get(name)
		if !isHeader {
			name, expected, _ = strings.Cut(expectation, "=")
			actual = r.getField(name)
		}
		if actual != expected {
			r.t.Errorf("%s is %q, expected %q: %s", name, actual, expected, r.body)
		}
	}
	return r
}

func (r testResponse) assertError(status int, reason, substring string) {
	r.t.Helper()
	r.assertStatus(status, "details.0.reason="+reason, "content-type: application/json")
	if message := r.getField("message"); !strings.Contains(message, substring) || len(message) > 500 {
		r.t.Errorf("the message should be short and contain %q: %.600s", substring, message)
	}
}
