package proxy

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/ration/ration/client/clienttest"
)

func TestTokenNamesTheUserAndTheLabels(t *testing.T) {
	f := startFixture(t, respondToChat)
	assertContains(t, f.post(chatPath, chatBody, "Ration-User: bob", "Ration-Labels: plan=staff"), "200 OK")
	f.assertCallCounts(1, clienttest.Reserve, clienttest.Settle)
	settle := f.listCharges()[1]
	if expected := map[string]string{"org": "acme", "model": "m", "provider": "local"}; settle.User != "ada" || !maps.Equal(settle.Labels, expected) ||
		settle.Usage.InputTokens != 7 || settle.Usage.OutputTokens != 2 {
		t.Errorf("got %+v, expected 7 and 2 tokens for ada with %v", settle, expected)
	}
}

func TestBackendNamesTheUserAndTheLabels(t *testing.T) {
	f := startFixture(t, respondToChat)
	for header, expectedText := range map[string]string{
		"Ration-User: ": "ration-user", "Ration-Labels: org": "ration-labels", "Ration-Labels: a=1,a=2": "repeated", "Ration-Labels: a=100%": "percent-encoded",
	} {
		assertContains(t, f.post(chatPath, chatBody, asBackend[0], asBackend[1], header), "400 Bad", expectedText)
	}
	f.assertCallCounts(0)

	// A saved prompt names no model, so a label from the header would otherwise stay.
	labels := "Ration-Labels: org=a%2Cb+c , model=free,provider=free"
	assertContains(t, f.post("/local/v1/responses", `{"prompt":{"id":"p"}}`, asBackend[0], asBackend[1], labels, "OpenAI-Project: p"), "200 OK", `"cost":0.5`)
	assertContains(t, f.listRequests()[0], "Openai-Project: p")
	if call, expected := f.listCharges()[0], map[string]string{"org": "a,b+c", "caller": "web", "provider": "local"}; call.User != "bob" || !maps.Equal(call.Labels, expected) {
		t.Errorf("got %+v, expected bob with %v", call, expected)
	}
}

func TestInvalidCredentialsAreRefused(t *testing.T) {
	const previousSecret = "the-previous-secret-of-32-characters"
	f := startFixture(t, respondToChat, func(c *Config) { c.TokenSecrets = append(c.TokenSecrets, TokenSecret{[]byte(previousSecret)}) })
	signClaims := func(method jwt.SigningMethod, key any, claims jwt.MapClaims) string {
		token, err := jwt.NewWithClaims(method, claims).SignedString(key)
		requireNoError(t, err)
		return token
	}
	future, key, hs256 := time.Now().Add(time.Hour).Unix(), []byte(secretText), jwt.SigningMethodHS256
	valid := jwt.MapClaims{"sub": "ada", "exp": future}
	for token, expectedText := range map[string]string{
		"":          "no API key",
		upstreamKey: "not a valid access token",
		signClaims(hs256, []byte("another secret"), valid):                                "not a valid access token",
		signClaims(jwt.SigningMethodNone, jwt.UnsafeAllowNoneSignatureType, valid):        "not a valid access token",
		signClaims(jwt.SigningMethodHS512, key, valid):                                    "not a valid access token",
		signClaims(hs256, key, jwt.MapClaims{"sub": "ada", "exp": 1}):                     "has expired",
		signClaims(hs256, key, jwt.MapClaims{"sub": "ada"}):                               "needs the claims",
		signClaims(hs256, key, jwt.MapClaims{"exp": future}):                              "needs the claims",
		signClaims(hs256, key, jwt.MapClaims{"sub": "ada", "exp": future * 1000}):         "in seconds",
		signClaims(hs256, key, jwt.MapClaims{"sub": 7, "exp": future}):                    "must be strings",
		signClaims(hs256, key, jwt.MapClaims{"sub": "ada", "exp": future, "nbf": future}): "not valid yet",
	} {
		assertContains(t, f.post(chatPath, chatBody, "Authorization: Bearer "+token, "Ration-User: bob"), "401 Un", expectedText)
		assertContains(t, f.get("/quota", "Authorization: Bearer "+token), "401 Un")
	}
	assertContains(t, f.get("/metrics"), "401 Un")
	f.assertCallCounts(0)
	assertContains(t, f.get("/metrics", asBackend[0]), `ration_proxy_requests_total{result="unauthenticated",upstream="local"} 11`)
	assertContains(t, f.post(chatPath, chatBody, "Authorization: bearer "+signClaims(hs256, []byte(previousSecret), valid)), "200 OK")

	withoutSecret := startFixture(t, respondToChat, func(c *Config) { c.TokenSecrets = nil })
	assertContains(t, withoutSecret.post(chatPath, chatBody, "Authorization: Bearer "+signClaims(hs256, []byte{}, valid)), "401 Un")
}

func TestCachedTokenExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		verifier := tokenVerifier{secrets: []TokenSecret{{[]byte(secretText)}}}
		token, err := verifier.secrets[0].SignToken("ada", nil, time.Now().Add(time.Hour))
		requireNoError(t, err)
		_, err = verifier.verifyToken(token)
		requireNoError(t, err)
		time.Sleep(time.Hour) // The bubble's clock advances at once.
		_, err = verifier.verifyToken(token)
		assertContains(t, fmt.Sprint(err), "has expired")
	})
}

func TestUpstreamGetsOnlyItsOwnKey(t *testing.T) {
	f := startFixture(t, respondToChat)
	for i, c := range [][4]string{ // the target and a header, and those that the upstream gets
		{"/LOCAL/v1/chat%2Fcompletions", "Api-Key: " + f.token, "/base/v1/chat/completions ", "Authorization: Bearer "},
		{"/local/v1/messages?beta=true", "X-Api-Key: " + f.token, "/base/v1/messages?beta=true ", "X-Api-Key: "},
		{"/local/v1beta/models/m:generateContent", "X-Goog-Api-Key: " + f.token, "/base/v1beta/models/m:generateContent ", "X-Goog-Api-Key: "},
		{"/local/v1beta/models/m%3AgenerateContent?alt=json&k%65y=" + f.token, "Cookie: " + f.token, ":generateContent?alt=json ", "X-Goog-Api-Key: "},
	} {
		req := f.newRequest(http.MethodPost, c[0], chatBody, c[1], "Authorization: Bearer another", "Content-Type: multipart/form-data; boundary=x",
			"Connection: Upgrade", "Upgrade: PRIVATE", "X-Goog-FieldMask: PRIVATE", "X-HTTP-Method-Override: PRIVATE", "OpenAI-Project: PRIVATE")
		req.ContentLength, req.Trailer = -1, http.Header{"X-Trailer": {"PRIVATE"}}
		assertContains(t, f.sendRequest(req), "200 OK")
		received := f.listRequests()[i]
		assertContains(t, received, c[2], c[3]+upstreamKey, "Content-Type: application/json", chatBody)
		assertLacks(t, received, "PRIVATE", "another", "Upgrade", "Trailer", "Accept-Encoding", f.proxy.GetAddr())
	}
}

func TestUnmeteredRequestsAreRefused(t *testing.T) {
	f := startFixture(t, respondToChat)
	for request, expectedStatus := range map[string]string{
		"POST /other/v1/chat/completions":                               "404",
		"POST /local/v1/files":                                          "403",
		"POST /local/v1/completions":                                    "403",
		"POST /local/v1/oauth/token":                                    "403",
		"POST /local/v1/Chat/Completions":                               "403",
		"POST /local/v1/chat/completions/":                              "403",
		"POST /local/v1/messages/batches":                               "403",
		"POST /local/v1/conversations/c/responses":                      "403",
		"POST /local/%2e%2e/v1/chat/completions":                        "403",
		"POST /local/v1/batches%3F/responses/input_tokens":              "403",
		"POST /local/v1/completions;/responses/input_tokens":            "403",
		"POST /local/v1/completions%23/responses/input_tokens":          "403",
		"POST /local/v1beta/models/m:generateContent:countTokens":       "403",
		"POST /local/v1beta/models/large/%2e%2e/small:generateContent":  "403",
		"POST /local/openai/deployments/large/chat/completions":         "403",
		"POST /local/v1/models":                                         "403",
		"post /local/v1/chat/completions":                               "403",
		"PUT /local/v1/chat/completions":                                "403",
		"GET /local/v1/chat/completions":                                "403",
		"GET /local/v1/responses/r":                                     "403",
		"GET /local/v1/realtime":                                        "403",
		"GET /local/v1/files/models":                                    "403",
		"GET /local/v1/models/%2e%2e":                                   "403",
		"GET /local/v1/models/m%2F..%2F..%2Ffiles":                      "403",
		"GET /local/v1beta/models/m:generateContent":                    "403",
		"DELETE /local/v1/models/m":                                     "403",
		"POST /local/v1beta/models/m:generateContent?fields=candidates": "400",
		"POST /local/v1beta/models/m:generateContent?alt=proto":         "400",
		"POST /local/v1beta/models/m:generateContent?alt=sse;a=b":       "400",
		"GET /local/v1/models?$httpMethod=DELETE":                       "400",
		"POST /local/v1/../v1/files":                                    "307", // to the proxy's own clean path
	} {
		method, target, _ := strings.Cut(request, " ")
		for _, headers := range [][]string{nil, asBackend} {
			if response := f.sendRequest(f.newRequest(method, target, chatBody, headers...)); !strings.HasPrefix(response, "HTTP/1.1 "+expectedStatus) {
				t.Errorf("%s: expected status %s, got:\n%s", request, expectedStatus, response)
			}
		}
	}
	assertContains(t, f.post(chatPath, chatBody, "Content-Encoding: gzip"), "400 Bad", "compressed")
	assertContains(t, f.post(chatPath, `{"model":"m","Model":"large"}`), "400 Bad", "repeats the key")
	assertContains(t, f.post("/local/v1/responses/input_tokens", `{"previous_response_id":"r"}`), "400 Bad", "stored at the provider")
	assertContains(t, f.post("/local/v1beta/cachedContents", "{}", "X-Goog-Api-Key: "+f.token), `"code":403`, "PERMISSION_DENIED")
	f.assertCallCounts(0)

	assertContains(t, f.get("/local/v1/models?limit=5", "Anthropic-Version: 1"), "200 OK")
	assertContains(t, f.listRequests()[0], "GET /base/v1/models?limit=5 ", "X-Api-Key: "+upstreamKey)
	assertContains(t, f.post("/local/v1/messages/count_tokens", chatBody, asBackend[0]), "200 OK")
	f.assertCallCounts(2)
}

func TestBodyPastItsBoundIsRefused(t *testing.T) {
	f := startFixture(t, respondToChat, func(c *Config) { c.MaxBodyBytes = int64(len(chatBody)) })

	// Neither request ends, so each response shows that the proxy did not wait for the rest.
	for _, rest := range []string{"Content-Length: 1000000000\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\n400\r\n" + chatBody + " "} {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", f.proxy.GetAddr())
		requireNoError(t, err)
		fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: proxy\r\nApi-Key: %s\r\n%s", chatPath, f.token, rest)
		requireNoError(t, conn.SetReadDeadline(time.Now().Add(20*time.Second)))
		statusLine, err := bufio.NewReader(conn).ReadString('\n')
		requireNoError(t, err)
		assertContains(t, statusLine, " 413 ")
		requireNoError(t, conn.Close())
	}

	f.proxy.bufferedBytes.Add(minBufferedBytes)
	assertContains(t, f.post(chatPath, chatBody), "503 Service", "The proxy is busy")
	f.proxy.bufferedBytes.Add(-minBufferedBytes)
	f.assertCallCounts(0)

	req := f.newRequest(http.MethodPost, chatPath, "")
	req.Body, req.ContentLength = io.NopCloser(strings.NewReader(chatBody)), -1
	assertContains(t, f.sendRequest(req), "200 OK")
}

func TestParseUpstreams(t *testing.T) {
	upstreams, err := ParseUpstreams([]string{"OpenAI=http://127.0.0.1:1/"}, []string{"openai:a:b", " gemini : c\n"})
	requireNoError(t, err)
	assertContains(t, fmt.Sprint(upstreams["openai"], upstreams["gemini"], len(upstreams)),
		"{http://127.0.0.1:1 a:b} {https://generativelanguage.googleapis.com c} 2")

	for expectedText, entries := range map[string][2][]string{
		"write NAME=URL":         {{"https://SECRET.example/?a=b"}, nil},
		"must start with":        {{"a=SECRET:8000"}, nil},
		"no user, query":         {{"a=https://u:SECRET@a.example"}, nil},
		"proxy's own paths":      {{"quota=https://a.example"}, nil},
		"already has an address": {{"a=https://a.example", "A=https://b.example"}, nil},
		"write NAME:KEY":         {nil, {"SECRET"}},
		"its name is not":        {nil, {"SECRET:openai"}},
		"already has a key":      {nil, {"openai:SECRET", "openai:SECRET"}},
	} {
		_, err := ParseUpstreams(entries[0], entries[1])
		assertContains(t, fmt.Sprint(err), expectedText)
		assertLacks(t, strings.ToUpper(fmt.Sprint(err)), "SECRET")
	}
}
