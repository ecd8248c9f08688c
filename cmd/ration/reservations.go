package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/usd"
)

type reservationsCommand struct {
	ID        string `arg:"" optional:"" help:"Show only this reservation."`
	User      string `placeholder:"USER" help:"Whose reservations and records to list."`
	RequestID string `placeholder:"ID" help:"Show only the user's reservation or record with this request id."`
	Open      bool   `help:"List only the open ones."`
	Count     int32  `default:"20" placeholder:"N" help:"How many to list at most. The default is 20."`
	serverFlags
}

func (*reservationsCommand) Help() string {
	return "A list is newest first, and needs an admin key. A caller key can show one reservation."
}

func (c *reservationsCommand) Validate() error {
	switch {
	case c.ID == "" && c.User == "":
		return errors.New("give --user, or the id of a reservation")
	case c.ID != "" && c.RequestID != "":
		return errors.New("--request-id does not go with the id of a reservation")
	case c.Open && (c.ID != "" || c.RequestID != ""):
		return errors.New("--open filters a list, so it does not go with an id")
	case c.Count < 1:
		return errors.New("--count must be at least 1")
	}
	return nil
}

func (c *reservationsCommand) Run(ctx context.Context, out *console) error {
	if c.ID != "" || c.RequestID != "" {
		request := &rationv1.GetReservationRequest{ReservationId: c.ID, User: c.User, RequestId: c.RequestID}
		response, err := c.newQuotaClient().GetReservation(ctx, request)
		return out.printResponse(response, err, func() { out.printReservation(response.GetReservation()) })
	}
	response, err := c.fetchPages(ctx)
	return out.printResponse(response, err, func() {
		if len(response.GetReservations()) == 0 {
			noun := "reservation or record"
			if c.Open {
				noun = "open reservation"
			}
			out.printLinef("%q has no %s.", c.User, noun)
			return
		}
		out.printReservationTable(response.GetReservations())
		if response.GetNextPageToken() != "" {
			out.getStderr().printLinef("There are older ones: raise --count, or use `ration export --user`.")
		}
	})
}

// fetchPages merges pages until it has c.Count rows or the last one.
func (c *reservationsCommand) fetchPages(ctx context.Context) (*rationv1.ListReservationsResponse, error) {
	merged := new(rationv1.ListReservationsResponse)
	for remainingCount := c.Count; ; {
		page, err := c.newAdminClient().ListReservations(ctx, &rationv1.ListReservationsRequest{
			User: c.User, OpenOnly: c.Open, PageSize: remainingCount, PageToken: merged.GetNextPageToken(),
		})
		merged.Reservations, merged.NextPageToken = append(merged.Reservations, page.GetReservations()...), page.GetNextPageToken()
		if remainingCount -= int32(len(page.GetReservations())); remainingCount <= 0 || page.GetNextPageToken() == "" {
			return merged, err
		}
	}
}

func (c *console) printReservationTable(reservations []*rationv1.LedgerRow) {
	rows := [][]string{{"RESERVATION", "CREATED", "STATE", "ESTIMATE", "TOKENS", "USD", "EXPIRES", "LABELS"}}
	for _, r := range reservations {
		tokens, cost := formatCharge(r)
		rows = append(rows, []string{
			r.GetReservationId(), formatTime(r.GetCreatedAt()), formatState(r), formatEstimate(r), tokens, cost,
			formatTime(r.GetExpiresAt()), formatPairs(r.GetLabels()),
		})
	}
	c.printTable(rows)
}

// printReservation prints one line for each field of r that has a value.
func (c *console) printReservation(r *rationv1.LedgerRow) {
	tokens, cost := formatCharge(r)
	if r.GetCharge().GetEstimated() {
		tokens += " (estimated)"
	}
	var requestedModel string
	if r.GetRequestedModel() != r.GetLabels()["model"] {
		requestedModel = r.GetRequestedModel()
	}
	var additionalModels []string
	for _, m := range r.GetCharge().GetAdditionalModels() {
		tokenCount := m.GetInputTokens() + m.GetOutputTokens() + m.GetCacheReadTokens() + m.GetCacheWriteTokens()
		additionalModels = append(additionalModels, fmt.Sprintf("%s (%s)", cmp.Or(m.GetModel(), r.GetLabels()["model"]), formatCount(tokenCount, "token")))
	}
	c.printTable(slices.DeleteFunc([][]string{
		{"Reservation", r.GetReservationId()},
		{"Request id", r.GetRequestId()},
		{"Parent", r.GetParentId()},
		{"User", r.GetUserId()},
		{"Labels", formatPairs(r.GetLabels())},
		{"Metadata", formatPairs(r.GetMetadata())},
		{"Requested model", requestedModel},
		{"Caller", r.GetCaller()},
		{"State", formatState(r)},
		{"Created", formatTime(r.GetCreatedAt())},
		{"Expires", formatTime(r.GetExpiresAt())},
		{"Closed", formatTime(r.GetClosedAt())},
		{"Estimate", formatEstimate(r)},
		{"Tokens", tokens},
		{"Token details", formatPairs(r.GetCharge().GetTokenDetails())},
		{"Items", formatPairs(r.GetCharge().GetItemCounts())},
		{"Additional models", strings.Join(additionalModels, ", ")},
		{"USD", cost},
	}, func(row []string) bool { return row[1] == "" || row[1] == emptyCell && row[0] != "User" }))
}

func formatState(r *rationv1.LedgerRow) string {
	if r.GetCorrected() {
		return r.GetState() + " (corrected)"
	}
	return r.GetState()
}

func formatEstimate(r *rationv1.LedgerRow) string {
	if r.EstimatedTokens == nil {
		return emptyCell
	}
	return strconv.FormatInt(r.GetEstimatedTokens(), 10)
}

func formatCharge(r *rationv1.LedgerRow) (tokens, cost string) {
	if r.GetCharge() == nil {
		return emptyCell, emptyCell
	}
	if cost = usd.FormatDecimal(r.GetCharge().GetCostNanousd()); r.GetUnpriced() {
		cost += " (unpriced)"
	}
	return strconv.FormatInt(r.GetCharge().GetTokens(), 10), cost
}

func formatPairs[Value any](values map[string]Value) string {
	if len(values) == 0 {
		return emptyCell
	}
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		pairs = append(pairs, fmt.Sprintf("%s=%v", name, values[name]))
	}
	return strings.Join(pairs, " ")
}
