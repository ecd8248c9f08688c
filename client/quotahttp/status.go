package quotahttp

import (
	"bytes"
	"crypto/sha256"
	_ "embed" // for meter.js
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/internal/metering"
	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/quotaheader"
)

// visibleQuota is a limit as end users see it. As in the headers, money is in
// dollars and Used includes the reserved amount.
type visibleQuota struct {
	Name        string          `json:"name"`
	DisplayName string          `json:"display_name,omitempty"`
	Unit        string          `json:"unit"`
	Window      string          `json:"window"`
	State       string          `json:"state"`
	Unlimited   bool            `json:"unlimited"`
	Limit       json.Number     `json:"limit,omitempty"`
	Used        json.Number     `json:"used"`
	Remaining   json.Number     `json:"remaining,omitempty"`
	Reset       *int64          `json:"reset,omitempty"`
	Credits     []visibleCredit `json:"credits,omitempty"`
}

// visibleCredit omits the id of a credit, which is the operator's.
type visibleCredit struct {
	Remaining json.Number `json:"remaining"`
	Until     *time.Time  `json:"until,omitempty"`
}

// StatusHandler responds with the user's quota headers, and with every visible quota
// as JSON. X-Quota-Reason is "paused" while a pause applies. It charges nothing.
func StatusHandler(quota *client.Client, identify Identify) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request, err := identify(r)
		if err != nil || request.User == "" {
			unidentifiedRefusal.writeResponse(w)
			return
		}
		if outer := metering.ClaimOuterState(r.Context(), quota, request.User); outer != nil {
			outer.RefundUnused(r.Context())
		}
		status, err := quota.GetStatus(r.Context(), request.User, request.Labels)
		if err != nil {
			newRefusal(r.Context(), err).writeResponse(w)
			return
		}
		limits, quotas := status.GetLimits(), []visibleQuota{}
		for _, limit := range limits {
			if quotaheader.IsVisibleQuota(limit) {
				quotas = append(quotas, newVisibleQuota(limit))
			}
		}
		metering.PublishLimits(r.Context(), limits)
		quotaheader.SetHeaders(w.Header(), limits, nil)
		if status.GetPaused() {
			quotaheader.SetReason(w.Header(), rationv1.Reason_REASON_PAUSED)
		}
		setJSONHeaders(w.Header())
		_ = json.NewEncoder(w).Encode(map[string][]visibleQuota{"quotas": quotas}) // It fails only if the user has disconnected.
	})
}

func newVisibleQuota(limit *client.Limit) visibleQuota {
	formatAmount := func(n int64) json.Number { return json.Number(quotaheader.FormatAmount(n, limit.GetUnit())) }
	quota := visibleQuota{
		Name: limit.GetName(), DisplayName: limit.GetDisplayName(), Unit: limit.GetUnit(), Window: limit.GetWindow(),
		State:     strings.ToLower(strings.TrimPrefix(limit.GetState().String(), "STATE_")),
		Unlimited: limit.GetUnlimited(),
		Used:      formatAmount(limit.GetUsed() + limit.GetReserved()),
	}
	if !quota.Unlimited {
		quota.Limit, quota.Remaining = formatAmount(limit.GetMax()), formatAmount(limit.GetRemaining())
	}
	if resetsIn := limit.GetResetsIn(); resetsIn != nil {
		quota.Reset = new(quotaheader.RoundUpToSeconds(resetsIn.AsDuration()))
	}
	for _, credit := range limit.GetCredits() {
		visible := visibleCredit{Remaining: formatAmount(credit.GetRemaining())}
		if credit.GetUntil() != nil {
			visible.Until = new(credit.GetUntil().AsTime())
		}
		quota.Credits = append(quota.Credits, visible)
	}
	return quota
}

//go:embed meter.js
var meterScript []byte

// MeterScript serves the JavaScript that defines the <ration-meter> element, which
// displays the response of [StatusHandler].
func MeterScript() http.Handler {
	etag := fmt.Sprintf(`"%.12x"`, sha256.Sum256(meterScript))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/javascript; charset=utf-8")
		w.Header().Set("Cache-Control", "no-cache")
		w.Header().Set("ETag", etag)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(meterScript))
	})
}
