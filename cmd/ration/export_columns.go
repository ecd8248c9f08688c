package main

import (
	"encoding/json/jsontext"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/usd"
)

type ledgerRow = *rationv1.LedgerRow

// ledgerColumns defines both the CSV columns and the JSON members of an export. They are the
// columns of ration.ledger. Add new ones at the end, because programs read CSV by position.
var ledgerColumns = []struct {
	name    string
	getCell func(ledgerRow) cell
}{
	{"reservation_id", func(r ledgerRow) cell { return cell{generatedCell, r.GetReservationId()} }},
	{"request_id", func(r ledgerRow) cell { return newOptionalCell(untrustedCell, r.GetRequestId()) }},
	{"user_id", func(r ledgerRow) cell { return cell{untrustedCell, r.GetUserId()} }},
	{"labels", func(r ledgerRow) cell { return newObjectCell(r.GetLabels(), appendJSONString) }},
	{"caller", func(r ledgerRow) cell { return cell{untrustedCell, r.GetCaller()} }},
	{"state", func(r ledgerRow) cell { return cell{generatedCell, r.GetState()} }},
	{"estimated_tokens", func(r ledgerRow) cell {
		return newIntCell(r.GetEstimatedTokens()).setNullUnless(r.EstimatedTokens != nil)
	}},
	{"tokens", setNullIfOpen(func(r ledgerRow) cell { return newIntCell(r.GetCharge().GetTokens()) })},
	{"input_tokens", setNullIfOpen(func(r ledgerRow) cell { return newIntCell(r.GetCharge().GetInputTokens()) })},
	{"output_tokens", setNullIfOpen(func(r ledgerRow) cell { return newIntCell(r.GetCharge().GetOutputTokens()) })},
	{"cache_read_tokens", setNullIfOpen(func(r ledgerRow) cell { return newIntCell(r.GetCharge().GetCacheReadTokens()) })},
	{"cache_write_tokens", setNullIfOpen(func(r ledgerRow) cell { return newIntCell(r.GetCharge().GetCacheWriteTokens()) })},
	{"cost_usd", setNullIfOpen(func(r ledgerRow) cell { return cell{literalCell, usd.FormatDecimal(r.GetCharge().GetCostNanousd())} })},
	{"estimated", setNullIfOpen(func(r ledgerRow) cell { return newBoolCell(r.GetCharge().GetEstimated()) })},
	{"created_at", func(r ledgerRow) cell { return newTimeCell(r.GetCreatedAt()) }},
	{"closed_at", setNullIfOpen(func(r ledgerRow) cell { return newTimeCell(r.GetClosedAt()) })},
	{"parent_id", func(r ledgerRow) cell { return newOptionalCell(generatedCell, r.GetParentId()) }},
	{"requests", func(r ledgerRow) cell { return newIntCell(int64(r.GetRequests())) }},
	{"unpriced", setNullIfOpen(func(r ledgerRow) cell { return newBoolCell(r.GetUnpriced()) })},
	{"requested_model", func(r ledgerRow) cell { return newOptionalCell(untrustedCell, r.GetRequestedModel()) }},
	{"token_details", setNullIfOpen(func(r ledgerRow) cell { return newObjectCell(r.GetCharge().GetTokenDetails(), appendJSONInt) })},
	{"item_counts", setNullIfOpen(func(r ledgerRow) cell { return newObjectCell(r.GetCharge().GetItemCounts(), appendJSONInt) })},
	{"additional_models", setNullIfOpen(func(r ledgerRow) cell { return newModelsCell(r.GetCharge().GetAdditionalModels()) })},
	{"provider_cost_usd", func(r ledgerRow) cell {
		if r.GetCharge() == nil || r.GetCharge().ProviderCostNanousd == nil {
			return cell{}
		}
		return cell{literalCell, usd.FormatDecimal(r.GetCharge().GetProviderCostNanousd())}
	}},
	{"metadata", func(r ledgerRow) cell { return newObjectCell(r.GetMetadata(), appendJSONString) }},
	{"corrected", func(r ledgerRow) cell { return newBoolCell(r.GetCorrected()) }},
}

// setNullIfOpen makes a column null in the row of an open reservation.
func setNullIfOpen(getCell func(ledgerRow) cell) func(ledgerRow) cell {
	return func(r ledgerRow) cell { return getCell(r).setNullUnless(r.GetCharge() != nil) }
}

// cell is one value of a row. Its kind says how each format must quote and escape the text.
type cell struct {
	kind cellKind
	text string
}

type cellKind uint8

const (
	nullCell      cellKind = iota
	literalCell            // a number or a boolean
	objectCell             // a JSON object or array
	generatedCell          // text that Ration generated
	untrustedCell          // text that a caller chose
)

func (c cell) setNullUnless(isPresent bool) cell {
	if !isPresent {
		return cell{}
	}
	return c
}

func newOptionalCell(kind cellKind, text string) cell {
	return cell{kind, text}.setNullUnless(text != "")
}

func newIntCell(n int64) cell { return cell{literalCell, strconv.FormatInt(n, 10)} }

func newBoolCell(b bool) cell { return cell{literalCell, strconv.FormatBool(b)} }

// newTimeCell formats t in UTC with six decimals. The width is fixed, so that times sort as text.
func newTimeCell(t *timestamppb.Timestamp) cell {
	// Package time formats RFC3339 several times faster than any other layout.
	text := t.AsTime().AppendFormat(make([]byte, 0, 32), time.RFC3339)
	point := len(text) - len("Z")
	text = strconv.AppendInt(text[:point], 1e6+int64(t.GetNanos()/1e3), 10)
	text[point] = '.'
	return cell{generatedCell, string(append(text, 'Z'))}
}

// newObjectCell formats members as a JSON object, sorted by name.
func newObjectCell[Value any](members map[string]Value, appendValue func([]byte, Value) []byte) cell {
	if len(members) == 0 {
		return cell{objectCell, "{}"}
	}
	names := slices.AppendSeq(make([]string, 0, 16), maps.Keys(members))
	slices.Sort(names)
	text, separator := make([]byte, 0, 128), byte('{')
	for _, name := range names {
		text = appendValue(append(appendJSONString(append(text, separator), name), ':'), members[name])
		separator = ','
	}
	return cell{objectCell, string(append(text, '}'))}
}

// newModelsCell formats models as ration.ledger does: as a JSON array of objects with no zero member.
func newModelsCell(models []*rationv1.ModelUsage) cell {
	if len(models) == 0 {
		return cell{objectCell, "[]"}
	}
	objects := make([]string, len(models))
	for i, m := range models {
		members := map[string]string{
			"model":              string(appendJSONString(nil, m.GetModel())),
			"input_tokens":       newIntCell(m.GetInputTokens()).text,
			"output_tokens":      newIntCell(m.GetOutputTokens()).text,
			"cache_read_tokens":  newIntCell(m.GetCacheReadTokens()).text,
			"cache_write_tokens": newIntCell(m.GetCacheWriteTokens()).text,
			"token_details":      newObjectCell(m.GetTokenDetails(), appendJSONInt).text,
		}
		maps.DeleteFunc(members, func(_, value string) bool { return value == `""` || value == "0" || value == "{}" })
		objects[i] = newObjectCell(members, func(b []byte, value string) []byte { return append(b, value...) }).text
	}
	return cell{objectCell, "[" + strings.Join(objects, ",") + "]"}
}

func appendJSONInt(b []byte, n int64) []byte { return strconv.AppendInt(b, n, 10) }

// appendJSONString appends text as a JSON string that has only graphic characters.
func appendJSONString(b []byte, text string) []byte {
	quoted, _ := jsontext.AppendQuote(b, text) // Protobuf has validated the UTF-8.
	if isGraphic(text) {
		return quoted
	}
	return append(b, replaceNonGraphic(string(quoted[len(b):]), escapeJSONRune)...)
}
