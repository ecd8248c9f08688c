package alert

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"
	"unicode"

	"github.com/ration/ration/internal/store"
)

// message is the body of a post. Money is in exact decimal dollars.
type message struct {
	ID          string      `json:"id"`
	At          time.Time   `json:"at"`
	Limit       string      `json:"limit"`
	DisplayName string      `json:"display_name,omitempty"`
	Subject     string      `json:"subject"`
	Threshold   int         `json:"threshold"`
	Used        json.Number `json:"used"`
	Max         json.Number `json:"max"`
	Unit        string      `json:"unit"`
	WindowStart *time.Time  `json:"window_start"`
	Shadow      bool        `json:"shadow"`
	Text        string      `json:"text"`
}

func newMessage(a store.Alert) message {
	m := message{
		ID: a.ID, At: a.At.UTC(), Limit: a.Limit, DisplayName: a.DisplayName, Subject: a.Subject, Threshold: a.Threshold, Shadow: a.Shadow,
		Used: json.Number(a.Unit.FormatAmount(a.Used)), Max: json.Number(a.Unit.FormatAmount(a.Max)), Unit: a.Unit.String(),
		Text: formatText(a),
	}
	if a.WindowStart != nil {
		m.WindowStart = new(a.WindowStart.UTC())
	}
	return m
}

func formatText(a store.Alert) string {
	counter := "limit " + formatCodeSpan(cmp.Or(a.DisplayName, a.Limit))
	if a.Shadow {
		counter = "shadow " + counter
	}
	if a.Subject != "" {
		counter += " for " + formatCodeSpan(a.Subject)
	}
	if a.WindowStart == nil && a.Used < a.Max && a.Threshold < 100 {
		// On a lifetime limit the percent is of the balance after the latest grant, not of Max.
		return fmt.Sprintf("Ration: %s has used %d%% of its credit (%s %s left).", counter, a.Threshold, a.Unit.FormatAmount(a.Max-a.Used), a.Unit)
	}
	event := fmt.Sprintf("has reached %d%%", a.Threshold)
	if a.Threshold == 100 && a.Used < a.Max {
		event = "had no room for a call"
	}
	return fmt.Sprintf("Ration: %s %s (%s of %s %s used).", counter, event, a.Unit.FormatAmount(a.Used), a.Unit.FormatAmount(a.Max), a.Unit)
}

// linkEscaper breaks up URLs and mentions, which chat tools detect even in plain text.
var linkEscaper = strings.NewReplacer("@", "[at]", ".", "[.]", "://", "[:]//")

// formatCodeSpan returns untrusted text as a code span that no chat tool interprets. Their
// markup languages differ, so it escapes all but a few punctuation characters.
func formatCodeSpan(s string) string {
	var b strings.Builder
	for _, r := range linkEscaper.Replace(s) {
		if unicode.In(r, unicode.Letter, unicode.Number, unicode.Mark) || strings.ContainsRune(` -_+=,.:/|"'’[]`, r) {
			b.WriteRune(r)
		} else {
			fmt.Fprintf(&b, `\u{%x}`, r)
		}
	}
	return "`" + b.String() + "`"
}
