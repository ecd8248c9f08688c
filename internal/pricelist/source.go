package pricelist

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxListBytes    = 16 << 20
	downloadTimeout = time.Minute
)

// ReadSource returns the list at source, a file or an http or https address, as UTF-8 with no byte
// order mark. Its errors do not repeat source, since an address can hold a password.
func ReadSource(ctx context.Context, source string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
	defer cancel()
	body, err := openSource(ctx, source)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	list, err := io.ReadAll(io.LimitReader(transform.NewReader(body, unicode.BOMOverride(transform.Nop)), maxListBytes+1))
	if len(list) > maxListBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", maxListBytes>>20)
	}
	return list, err
}

func openSource(ctx context.Context, source string) (io.ReadCloser, error) {
	if lower := strings.ToLower(source); !strings.HasPrefix(lower, "http://") && !strings.HasPrefix(lower, "https://") {
		return os.Open(source)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, source, nil)
	if err != nil {
		return nil, removeAddress(err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, removeAddress(err)
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, fmt.Errorf("%s answered %s", response.Request.URL.Host, response.Status)
	}
	return response.Body, nil
}

func removeAddress(err error) error {
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return urlErr.Err
	}
	return err
}
