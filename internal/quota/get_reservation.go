package quota

var errNoSuchRequest = &Error{NotFound, "RESERVATION_NOT_FOUND", "request_id names no reservation or record of this user: it was denied, never sent, or pruned"}

// prepareGetReservation checks that the call names one reservation, and derives its ID if it is not given.
func (c *Call) prepareGetReservation() error {
	switch hasID := c.ID != (ID{}); {
	case hasID && c.RequestID != "":
		return NewInvalidFieldError("request_id", "conflicts with reservation_id: set only one of them")
	case hasID:
		return nil
	case c.User == "" || c.RequestID == "":
		return NewInvalidFieldError("reservation_id", "is empty: give it a value, or set both user and request_id")
	}
	c.ID = NewID(c.User, c.RequestID)
	return nil
}

// decideGetReservation returns r as it is stored. It appends no event, not even an expiry that is due.
func decideGetReservation(call *Call, r *Reservation, result *Result) error {
	switch {
	case r != nil && r.Err != nil:
		return newUndecodableError(r.Err)
	case r != nil && r.State != 0 && (call.User == "" || call.User == r.User): // A grant has no State.
		result.Reservation = new(*r) // Later calls of the batch can change r.
		return nil
	case call.RequestID != "":
		return errNoSuchRequest
	}
	return newNotFoundError("reservation_id")
}
