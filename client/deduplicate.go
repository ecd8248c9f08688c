package client

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/ration/ration/client/internal/rpcerror"
)

// maxRefundsPerKey is how many refunded requests may share a DeduplicationKey.
const maxRefundsPerKey = 10

// reserveOnce grants req only if no other request with its user and DeduplicationKey is open or
// charged. The key's requests use a sequence of ids, and advance past each that was refunded.
// The ids contain a hash of the key, so an end user cannot name one of the backend's own.
func (c *Client) reserveOnce(ctx context.Context, req Request) (*Reservation, error) {
	if req.ID != "" {
		return nil, errors.New("ration: a Request may have an ID or a DeduplicationKey, not both")
	}
	hash := sha256.Sum256([]byte(req.DeduplicationKey))
	for refundCount := range maxRefundsPerKey {
		req.ID = fmt.Sprintf("deduplicated-%x-%d", hash[:16], refundCount)
		r, err := c.reserve(ctx, req)
		if err == nil && r.Unchecked {
			// Duplicates cannot be detected in an outage, and those with one id would be charged once.
			_ = r.Refund(ctx) // The queue reports a loss to OnLost.
			req.ID, req.DeduplicationKey = "", ""
			return c.reserve(ctx, req)
		}
		switch rpcerror.GetReason(err) {
		case "RESERVATION_REFUNDED":
		case "REQUEST_ID_REUSED": // The labels or the estimate differ, and the error does not give the state.
			if row, err := c.GetReservationByRequest(ctx, req.User, req.ID); row.GetState() != "refunded" {
				return nil, cmp.Or(err, ErrDuplicate)
			}
		case "RESERVATION_SETTLED", "RESERVATION_EXPIRED":
			return nil, ErrDuplicate
		default:
			return r, err
		}
	}
	return nil, ErrDuplicate
}
