// Package brief converts a MultiplexResponse to and from its brief form, which omits the
// metadata of a LimitStatus (its name, maximum, reset time and so on) if an earlier status
// has the same. Consecutive results usually describe the same limits, and encoding that
// metadata took as long as the rest of the stream's work. Amounts and credits are always sent.
package brief

import rationv1 "github.com/ration/ration/gen/ration/v1"

// ShortenResponse clears the metadata of each status if it equals that of the last full
// status at the same index of a result.
func ShortenResponse(response *rationv1.MultiplexResponse) {
	response.Brief = true
	visitStatuses(response, func(status, lastFull *rationv1.LimitStatus) (isFull bool) {
		if isFull = lastFull == nil || !hasSameMetadata(status, lastFull); !isFull {
			copyMetadata(status, nil)
		}
		return isFull
	})
}

// RestoreResponse reverses ShortenResponse. Statuses then share their per, resets_at and resets_in.
func RestoreResponse(response *rationv1.MultiplexResponse) {
	if !response.GetBrief() {
		return
	}
	visitStatuses(response, func(status, lastFull *rationv1.LimitStatus) (isFull bool) {
		if isFull = status.GetName() != ""; !isFull {
			copyMetadata(status, lastFull)
		}
		return isFull
	})
}

// visitStatuses calls visit with each status and the last full status at its index, or nil.
func visitStatuses(response *rationv1.MultiplexResponse, visit func(status, lastFull *rationv1.LimitStatus) (isFull bool)) {
	var lastFull []*rationv1.LimitStatus
	for _, result := range response.GetResults() {
		for i, status := range getLimits(result) {
			if i == len(lastFull) {
				lastFull = append(lastFull, nil)
			}
			if visit(status, lastFull[i]) {
				lastFull[i] = status
			}
		}
	}
}

// hasSameMetadata does not compare per, unit and window, which are fixed for a name.
func hasSameMetadata(a, b *rationv1.LimitStatus) bool {
	return a.GetName() == b.GetName() && a.GetDisplayName() == b.GetDisplayName() &&
		a.GetMax() == b.GetMax() && a.GetUnlimited() == b.GetUnlimited() &&
		a.GetShadow() == b.GetShadow() && a.GetVisible() == b.GetVisible() &&
		a.GetResetsAt().AsTime().Equal(b.GetResetsAt().AsTime()) && a.GetResetsIn().AsDuration() == b.GetResetsIn().AsDuration()
}

func copyMetadata(to, from *rationv1.LimitStatus) {
	to.Name, to.Per, to.Unit, to.Window = from.GetName(), from.GetPer(), from.GetUnit(), from.GetWindow()
	to.Max, to.Unlimited, to.Shadow, to.Visible = from.GetMax(), from.GetUnlimited(), from.GetShadow(), from.GetVisible()
	to.DisplayName, to.ResetsAt, to.ResetsIn = from.GetDisplayName(), from.GetResetsAt(), from.GetResetsIn()
}

func getLimits(result *rationv1.Result) []*rationv1.LimitStatus {
	switch r := result.GetResponse().(type) {
	case *rationv1.Result_Reserve:
		return r.Reserve.GetLimits()
	case *rationv1.Result_Settle:
		return r.Settle.GetLimits()
	case *rationv1.Result_Refund:
		return r.Refund.GetLimits()
	case *rationv1.Result_Extend:
		return r.Extend.GetLimits()
	case *rationv1.Result_Record:
		return r.Record.GetLimits()
	case *rationv1.Result_GetStatus:
		return r.GetStatus.GetLimits()
	}
	return nil
}
