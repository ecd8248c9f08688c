package main

import "testing"

func TestUsageFlagsReachTheLedgerAndTheExport(t *testing.T) {
	t.Parallel()
	sh, s := startShell(t, shopPolicy+"  big: {input: 10, output: 20, per_item: {web_search: 0.01}}\n")
	id := sh.requireReservation("--user=alice", "--label=model=cheap", "--tokens=1")
	sh.assertCommand(exitFailed, "need the usage too", "settle", id, "--served-model=big")
	sh.assertCommand(exitFailed, "anthropic.usage is missing", "settle", id, "--anthropic", writeFile(t, "error.json", `{"type": "error"}`))
	sh.assertCommand(exitFailed, "is not one JSON value", "settle", id, "--openai", writeFile(t, "stream.txt", "data: {}\n"))
	sh.assertCommand(0, "Settled", "settle", id, "--input-tokens=100", "--token-detail=audio_input=30", "--item=web_search=2",
		"--served-model=big", "--served-tier=flex", "--provider-cost-usd=0.5")
	sh.assertCommand(0, `"requested_model":"cheap","token_details":{"audio_input":30},"item_counts":{"web_search":2},"additional_models":[],"provider_cost_usd":0.5`,
		"export", "--json", "--label=model=big", "--label=service_tier=flex")
	sh.assertCommand(0, "Labels model=big service_tier=flex Requested model cheap", "reservations", id)
	sh.assertCommand(0, "Token details audio_input=30 Items web_search=2 USD 0.021", "reservations", id)

	response := writeFile(t, "response.json", byteOrderMark+`{"model": "big", "usage": {"input_tokens": 10, "output_tokens": 1, "iterations": [
		{"type": "message", "input_tokens": 10, "output_tokens": 1}, {"type": "advisor_message", "model": "big", "input_tokens": 5, "output_tokens": 0}]}}`)
	sh.assertCommand(exitFailed, "the usage is missing", "record", "--user=bob")
	sh.assertCommand(exitFailed, "response has the tokens", "record", "--user=bob", "--anthropic", response, "--tokens=1")
	for range 2 {
		sh.assertCommand(0, "Recorded batch-1.", "record", "--user=bob", "--anthropic", response, "--id=batch-1", "--at=2026-03-09T10:00")
	}
	sh.assertCommand(0, `"additional_models":[{"input_tokens":5,"model":"big"}],"provider_cost_usd":null`, "export", "--json", "--user=bob")
	sh.assertCommand(0, "Additional models big (5 tokens)", "reservations", "--user=bob", "--request-id=batch-1")
	sh.assertCommand(0, "Recorded", "record", "--user=carol", "--label=model=big", "--item=image=1", "--at=2026-02-01")
	sh.assertCommand(0, "big per_item.image 0 1", "top", "--at=2026-02")
	s.AssertRows("SELECT user_id, tokens, cost_usd, created_day::text FROM ration.ledger WHERE NOT unpriced ORDER BY 1", "alice|100|0.021|2026-03-10", "bob|16|0.00017|2026-03-09")
}
