package client

import (
	"context"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// LedgerRow is the stored state of a reservation or a record.
type LedgerRow = rationv1.LedgerRow

// GetReservation returns the state of the reservation or record with this id, and changes
// nothing. If there is none, the error has the gRPC code NotFound.
func (c *Client) GetReservation(ctx context.Context, id string) (*LedgerRow, error) {
	return c.getReservation(ctx, &rationv1.GetReservationRequest{ReservationId: id})
}

// GetReservationByRequest is [Client.GetReservation] for the User and ID of a [Request].
func (c *Client) GetReservationByRequest(ctx context.Context, user, requestID string) (*LedgerRow, error) {
	return c.getReservation(ctx, &rationv1.GetReservationRequest{User: user, RequestId: requestID})
}

func (c *Client) getReservation(ctx context.Context, request *rationv1.GetReservationRequest) (*LedgerRow, error) {
	outcome := c.invokeUnlessClosing(ctx, &rationv1.Call{Request: &rationv1.Call_GetReservation{GetReservation: request}})
	return outcome.Result.GetGetReservation().GetReservation(), outcome.Err
}
