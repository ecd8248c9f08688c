package grpcapi

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"fmt"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/export"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/scan"
	"github.com/ration/ration/internal/store"
)

// maxPageSize keeps a response under gRPC's default limit of 4 MiB.
const maxPageSize = 100

func (a *Admin) ListReservations(ctx context.Context, r *rationv1.ListReservationsRequest) (*rationv1.ListReservationsResponse, error) {
	count, sizeErr := parsePageSize(r.GetPageSize())
	before, tokenErr := decodePageToken(r.GetPageToken(), func(key *store.LedgerKey) dbtime.Time { return key.CreatedAt })
	if err := cmp.Or(quota.CheckText("user", r.GetUser(), true), sizeErr, tokenErr); err != nil {
		return nil, toStatus(err)
	}
	reservations, next, err := a.store.ListReservations(ctx, store.ReservationQuery{
		User: r.GetUser(), IsOpenOnly: r.GetOpenOnly(), Before: before, Count: count,
	})
	if err != nil {
		return nil, toStatus(err)
	}
	response := &rationv1.ListReservationsResponse{NextPageToken: encodePageToken(next)}
	for _, reservation := range reservations {
		if reservation.Err != nil {
			return nil, toStatus(scan.CheckDecoded(&store.StoredEvent{Err: reservation.Err}))
		}
		response.Reservations = append(response.Reservations, export.NewLedgerRow(reservation))
	}
	return response, nil
}

func parsePageSize(size int32) (int, error) {
	if size < 0 {
		return 0, quota.NewInvalidFieldError("page_size", fmt.Sprintf("is negative: give 1 to %d, or omit it", maxPageSize))
	}
	return min(cmp.Or(int(size), maxPageSize), maxPageSize), nil
}

// pageKey is the position at which a page ends.
type pageKey interface {
	store.LedgerKey | store.ChangeKey
}

func encodePageToken[Key pageKey](key *Key) string {
	if key == nil {
		return ""
	}
	encoded, _ := binary.Append(nil, binary.BigEndian, key) // Each pageKey has a fixed size.
	return base64.RawURLEncoding.EncodeToString(encoded)
}

func decodePageToken[Key pageKey](token string, getTime func(*Key) dbtime.Time) (*Key, error) {
	if token == "" {
		return nil, nil //nolint:nilnil // nil is the first page
	}
	key := new(Key)
	encoded, err := base64.RawURLEncoding.DecodeString(token)
	if err == nil {
		_, err = binary.Decode(encoded, binary.BigEndian, key)
	}
	if year := getTime(key).ToStd().Year(); err != nil || len(encoded) != binary.Size(key) || year < 1 || year > 9999 {
		return nil, quota.NewInvalidFieldError("page_token", "is malformed: pass the next_page_token of the previous response")
	}
	return key, nil
}
