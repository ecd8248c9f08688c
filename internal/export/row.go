package export

import (
	"cmp"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quota"
)

// NewLedgerRow returns the row of a reservation or a record.
func NewLedgerRow(r *quota.Reservation) *rationv1.LedgerRow {
	row := &rationv1.LedgerRow{
		ReservationId: r.ID.String(), RequestId: r.RequestID, UserId: r.User, Caller: r.Actor,
		Labels: r.Charge.GetServedLabels(r.Labels), RequestedModel: r.Labels[quota.LabelModel],
		Metadata: r.Metadata, Corrected: len(r.Corrections) > 0,
		State: r.State.String(), CreatedAt: timestamppb.New(cmp.Or(r.OccurredAt, r.ReservedAt).ToStd()),
	}
	if r.ExpiresAt != 0 { // A record was never open.
		row.EstimatedTokens = new(r.Estimate.SumTokens())
	}
	if u := &r.Charge; r.State != quota.Open {
		row.Charge = &rationv1.Usage{
			Tokens: u.SumTokens(), InputTokens: u.Input, OutputTokens: u.Output, CacheReadTokens: u.CacheRead,
			CacheWriteTokens: u.CacheWrite, CostNanousd: &u.CostNanoUSD, Estimated: u.Estimated,
		}
		setDetails(row.Charge, u.GetDetails())
		row.Unpriced, row.ClosedAt = u.Unpriced, timestamppb.New(r.UpdatedAt.ToStd())
	} else {
		row.ExpiresAt = timestamppb.New(r.ExpiresAt.ToStd())
	}
	if r.Parent != (quota.ID{}) {
		row.ParentId = r.Parent.String()
	} else if r.Charged {
		row.Requests = 1
	}
	return row
}

// setDetails copies d to charge, except for the model and the tier, which are in the row's labels.
func setDetails(charge *rationv1.Usage, d *quota.Details) {
	charge.TokenDetails, charge.ItemCounts, charge.ProviderCostNanousd = d.TokenDetails, d.ItemCounts, d.ProviderCostNanoUSD
	for _, m := range d.AdditionalModels {
		charge.AdditionalModels = append(charge.AdditionalModels, &rationv1.ModelUsage{
			Model: m.Model, InputTokens: m.Input, OutputTokens: m.Output,
			CacheReadTokens: m.CacheRead, CacheWriteTokens: m.CacheWrite, TokenDetails: m.TokenDetails,
		})
	}
}
