package report

import (
	"cmp"
	"encoding/base64"
	"encoding/json"

	"github.com/ration/ration/internal/quota"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
	// maxReadsPerPage bounds the work for a page whose filter discards most of what is read.
	maxReadsPerPage = 20
)

var errMalformedPageToken = quota.NewInvalidFieldError("page_token", "is malformed: pass the next_page_token of the previous response")

// Page selects one page of a list.
type Page struct {
	Size  int    // zero for the default
	Token string // empty for the first page
}

// parseCursor decodes the token into cursor, and returns the size of the page.
func (p Page) parseCursor(cursor any) (size int, err error) {
	if p.Size < 0 {
		return 0, quota.NewInvalidFieldError("page_size", "is negative: give 1 to 1,000, or omit it")
	}
	if p.Token != "" {
		if text, err := base64.RawURLEncoding.DecodeString(p.Token); err != nil || json.Unmarshal(text, cursor) != nil {
			return 0, errMalformedPageToken
		}
	}
	return min(cmp.Or(p.Size, defaultPageSize), maxPageSize), nil
}

func formatPageToken(cursor any) string {
	text, _ := json.Marshal(cursor) // A cursor has only strings, numbers and booleans.
	return base64.RawURLEncoding.EncodeToString(text)
}
