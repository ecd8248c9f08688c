package alert

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/ration/ration/internal/store"
)

const (
	postTimeout      = 15 * time.Second
	maxResponseBytes = 64 << 10

	// The Standard Webhooks specification bounds the decoded secret.
	minSecretBytes = 24
	maxSecretBytes = 64
)

// Webhook is where alerts are posted. Its URL is a secret, as a chat tool's is, so
// no error or log line quotes it.
type Webhook struct {
	url     *url.URL
	urlHash []byte                    // identifies the URL in the database
	signer  *standardwebhooks.Webhook // nil for no signature
	client  *http.Client
}

// NewWebhook checks a URL and a secret in the Standard Webhooks form, which may be empty.
func NewWebhook(rawURL, secret string) (*Webhook, error) {
	u, err := url.Parse(strings.TrimSpace(rawURL))
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		return nil, errors.New("the alert webhook is not a URL: give one that starts with https:// or http://")
	}
	urlHash := sha256.Sum256([]byte(u.String()))
	w := &Webhook{url: u, urlHash: urlHash[:], client: &http.Client{
		Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, MaxIdleConnsPerHost: maxConcurrentPosts, IdleConnTimeout: postTimeout},
		Timeout:   postTimeout,
		// A redirect would send users' ids to another host, or turn the POST into a GET.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	if secret != "" {
		if w.signer, err = newSigner(secret); err != nil {
			return nil, fmt.Errorf("%w: make one with `echo whsec_$(openssl rand -base64 32)`", err)
		}
	}
	return w, nil
}

func newSigner(secret string) (*standardwebhooks.Webhook, error) {
	key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(strings.TrimSpace(secret), "whsec_"))
	if err != nil {
		return nil, errors.New("the alert secret is not base64")
	}
	if len(key) < minSecretBytes || len(key) > maxSecretBytes {
		return nil, fmt.Errorf("the alert secret must decode to %d to %d bytes, not %d", minSecretBytes, maxSecretBytes, len(key))
	}
	return standardwebhooks.NewWebhookRaw(key)
}

// postAlert makes one attempt to deliver a.
func (w *Webhook) postAlert(ctx context.Context, a store.Alert) postResult {
	request, err := w.newRequest(ctx, a)
	if err != nil {
		return postResult{failure: w.redactError(err)}
	}
	response, err := w.client.Do(request)
	if err != nil {
		return postResult{failure: w.redactError(err)}
	}
	defer response.Body.Close()
	_, _ = io.CopyN(io.Discard, response.Body, maxResponseBytes) // so that the connection can be reused
	result := postResult{statusCode: response.StatusCode, retryAfter: parseRetryAfter(response.Header.Get("Retry-After"))}
	switch response.StatusCode / 100 {
	case 2:
	case 3:
		result.failure = fmt.Sprintf("status %d: redirects are not followed, so give the final URL", response.StatusCode)
	default:
		result.failure = fmt.Sprintf("status %d", response.StatusCode)
	}
	return result
}

func (w *Webhook) newRequest(ctx context.Context, a store.Alert) (*http.Request, error) {
	body, err := json.Marshal(newMessage(a))
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	now := time.Now() // of this attempt: receivers reject an old signature
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "ration")
	request.Header.Set(standardwebhooks.HeaderWebhookID, a.ID)
	request.Header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	if w.signer != nil {
		signature, err := w.signer.Sign(a.ID, now, body)
		if err != nil {
			return nil, err
		}
		request.Header.Set(standardwebhooks.HeaderWebhookSignature, signature)
	}
	return request, nil
}

// redactError returns the text of err without the URL, its host, or any quoted part of the
// response, which can echo the request.
func (w *Webhook) redactError(err error) string {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	text, _, _ := strings.Cut(err.Error(), `"`)
	return strings.TrimSpace(strings.ReplaceAll(text, w.url.Hostname(), "HOST"))
}
