package store

import (
	"encoding/binary"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"errors"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/jsonstring"
	"github.com/ration/ration/internal/packed"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/pricing"
	"github.com/ration/ration/internal/quota"
)

// This file encodes the columns that hold several values. Their formats are stored, so they
// may only be extended. The one exception is PackedReservation, which stays in memory.

// ration.counters.timeline is a series of triples of 64-bit integers: first (At, Rate, Carry),
// then (End, Used, Reserved) for each slot. The width is fixed so that ration.usage can read it.
const tripleSize = 24

func appendTimeline(b []byte, t *counter.Timeline) []byte {
	b = appendTriple(b, t.At, t.Rate, t.Carry)
	for _, s := range t.Slots {
		b = appendTriple(b, s.End, s.Used, s.Reserved)
	}
	return b
}

func appendTriple(b []byte, t dbtime.Time, x, y int64) []byte {
	for _, v := range [...]int64{int64(t), x, y} {
		b = binary.BigEndian.AppendUint64(b, uint64(v))
	}
	return b
}

func readTriple(b []byte) (t dbtime.Time, x, y int64) {
	return dbtime.Time(binary.BigEndian.Uint64(b)), int64(binary.BigEndian.Uint64(b[8:])), int64(binary.BigEndian.Uint64(b[16:]))
}

func unpackTimeline(b []byte) (t counter.Timeline, err error) {
	if len(b) == 0 {
		return t, nil
	}
	if len(b)%tripleSize != 0 {
		return t, packed.ErrCorrupt
	}
	t.At, t.Rate, t.Carry = readTriple(b)
	if slotCount := len(b)/tripleSize - 1; slotCount > 0 {
		t.Slots = make([]counter.Slot, slotCount, slotCount+1)
		for i := range t.Slots {
			s := &t.Slots[i]
			s.End, s.Used, s.Reserved = readTriple(b[(i+1)*tripleSize:])
		}
	}
	return t, nil
}

// ration.history.terms has these flags; the policy version; the five prices, which only a
// reservation of stored format 1 has; the attempts (their count, then the ID and Abandoned of
// each); the markups (their count, then the limit and the markup of each); and then the holds.
const (
	termsHasPrice = 1 << iota
	termsNeedsPrice
	termsIsContinuation
	termsHasAttempts
	termsHasVersion
	termsHasMarkups
	termsHasAccountPlan
)

// packFlags returns an integer in which bit i is flags[i].
func packFlags(flags ...bool) (bits int64) {
	for i, isSet := range flags {
		if isSet {
			bits |= 1 << i
		}
	}
	return bits
}

func appendTerms(b []byte, t *quota.PricesAndHolds, user string) []byte {
	flags := packFlags(t.Format1Price != nil, t.NeedsPrice, t.IsContinuation, len(t.Attempts) > 0, t.PolicyVersion != 0,
		len(t.Markups) > 0, t.HasAccountPlan)
	if flags == 0 && len(t.Holds) == 0 {
		return b
	}
	b = packed.AppendInts(b, flags)
	if flags&termsHasVersion != 0 {
		b = packed.AppendInts(b, int64(t.PolicyVersion))
	}
	if p := t.Format1Price; p != nil {
		b = packed.AppendInts(b, p.Input, p.Output, p.CacheRead, p.CacheWrite, p.PerRequest)
	}
	if flags&termsHasAttempts != 0 {
		b = packed.AppendInts(b, int64(len(t.Attempts)))
		for _, a := range t.Attempts {
			b = packed.AppendBool(packed.AppendInts(b, int64(a.ID)), a.Abandoned)
		}
	}
	if flags&termsHasMarkups != 0 {
		b = packed.AppendInts(b, int64(len(t.Markups)))
		for _, m := range t.Markups {
			b = packed.AppendInts(b, int64(m.Limit), int64(m.Markup))
		}
	}
	return appendHolds(b, t.Holds, user)
}

func unpackTerms(b []byte, user string) (t quota.PricesAndHolds, err error) {
	if len(b) == 0 {
		return t, nil
	}
	d := packed.Decoder{Rest: b}
	flags := d.ReadInt()
	t.NeedsPrice, t.IsContinuation, t.HasAccountPlan = flags&termsNeedsPrice != 0, flags&termsIsContinuation != 0, flags&termsHasAccountPlan != 0
	if flags&termsHasVersion != 0 {
		t.PolicyVersion = int32(d.ReadInt())
	}
	if flags&termsHasPrice != 0 {
		t.Format1Price = &pricing.Flat{Input: d.ReadInt(), Output: d.ReadInt(), CacheRead: d.ReadInt(), CacheWrite: d.ReadInt(), PerRequest: d.ReadInt()}
	}
	if flags&termsHasAttempts != 0 {
		for count := d.ReadInt(); count > 0 && d.Err == nil; count-- {
			t.Attempts = append(t.Attempts, quota.Attempt{ID: uint64(d.ReadInt()), Abandoned: d.ReadBool()})
		}
	}
	if flags&termsHasMarkups != 0 {
		for count := d.ReadInt(); count > 0 && d.Err == nil; count-- {
			t.Markups = append(t.Markups, quota.LimitMarkup{Limit: int32(d.ReadInt()), Markup: policy.Markup(d.ReadInt())})
		}
	}
	t.Holds, err = unpackHolds(d.Rest, user)
	return t, errors.Join(d.Err, err)
}

// A hold has its limit, period in seconds, slot, amount and subject. If the subject equals
// the row's user_id, subjectIsUser replaces its length and bytes.
const (
	subjectIsUser   = -1
	microsPerSecond = 1_000_000
)

func appendHolds(b []byte, holds []quota.Hold, user string) []byte {
	for i := range holds {
		h := &holds[i]
		b = packed.AppendInts(b, int64(h.Limit), int64(h.Period/microsPerSecond), int64(h.Slot), h.Amount)
		if h.Subject == user {
			b = packed.AppendInts(b, subjectIsUser)
		} else {
			b = packed.AppendString(b, h.Subject)
		}
	}
	return b
}

func unpackHolds(b []byte, user string) ([]quota.Hold, error) {
	if len(b) == 0 {
		return nil, nil
	}
	var scratch [8]quota.Hold // The result is allocated once, at its final size.
	holds, d := scratch[:0], packed.Decoder{Rest: b}
	for len(d.Rest) > 0 {
		h := quota.Hold{
			Limit: int32(d.ReadInt()), Period: dbtime.Time(d.ReadInt() * microsPerSecond),
			Slot: dbtime.Time(d.ReadInt()), Amount: d.ReadInt(), Subject: user,
		}
		if size := d.ReadInt(); size != subjectIsUser {
			h.Subject = string(d.ReadBytes(size))
		}
		holds = append(holds, h)
	}
	return append(make([]quota.Hold, 0, len(holds)), holds...), d.Err
}

// appendLabels appends labels as a JSON object sorted by name, or nothing if there are none.
// json.Marshal would cost more than the decision does.
func appendLabels(b []byte, labels map[string]string) []byte {
	if len(labels) == 0 {
		return b
	}
	names := make([]string, 0, quota.MaxLabels)
	for name := range labels {
		names = append(names, name)
	}
	slices.Sort(names)
	separator := byte('{')
	for _, name := range names {
		b = jsonstring.AppendQuoted(append(b, separator), name)
		b = jsonstring.AppendQuoted(append(b, ':'), labels[name])
		separator = ','
	}
	return append(b, '}')
}

// labelCache has decoded labels by their JSON, of which a history has few distinct values.
// The maps are shared, so they must not be changed. A nil labelCache stores nothing.
type labelCache map[string]map[string]string

func (cache labelCache) decode(text []byte) (map[string]string, error) {
	if labels, ok := cache[string(text)]; ok {
		return labels, nil
	}
	key := string(text)
	labels, isPlain := splitPlainLabels(key)
	if !isPlain {
		var unescaped map[string]string
		if err := json.Unmarshal(text, &unescaped); err != nil {
			return unescaped, err
		}
		labels = unescaped
	}
	if cache != nil && len(cache) < maxCachedLabelSets {
		cache[key] = labels
	}
	return labels, nil
}

// maxCachedLabelSets keeps the cache cheap for a history in which most calls differ in their labels.
const maxCachedLabelSets = 256

// splitPlainLabels decodes output of appendLabels that has no escapes, in a fifth of the
// time of json.Unmarshal. isPlain is false for any other text.
func splitPlainLabels(text string) (labels map[string]string, isPlain bool) {
	rest, isPlain := strings.CutPrefix(text, `{"`)
	for i := range len(text) {
		isPlain = isPlain && text[i] >= ' ' && text[i] != '\\'
	}
	if !isPlain || !utf8.ValidString(text) {
		return nil, false
	}
	for labels = map[string]string{}; isPlain; rest, isPlain = strings.CutPrefix(rest, `,"`) {
		var name string
		name, rest, _ = strings.Cut(rest, `"`)
		if rest, isPlain = strings.CutPrefix(rest, `:"`); !isPlain {
			break
		}
		if labels[name], rest, _ = strings.Cut(rest, `"`); rest == "}" {
			return labels, true
		}
	}
	return nil, false
}

// appendDetails appends the JSON of ration.history.details, or nothing if details is nil.
func appendDetails(b []byte, details *quota.Details) []byte {
	if details == nil {
		return b
	}
	// Only invalid UTF-8 fails to encode, and validation has rejected that.
	encoded, _ := jsonv2.Marshal(details, jsonv2.Deterministic(true))
	return append(b, encoded...)
}

func decodeDetails(text []byte) (*quota.Details, error) {
	if len(text) == 0 {
		return nil, nil
	}
	details := new(quota.Details)
	return details, jsonv2.Unmarshal(text, details)
}

// AppendUsage appends u in a format for memory and temporary files, which is never stored.
func AppendUsage(b []byte, u *quota.Usage) []byte {
	b = packed.AppendInts(b, packFlags(u.CostGiven, u.Estimated, u.Unpriced, u.Details != nil),
		u.Unsplit, u.Input, u.Output, u.CacheRead, u.CacheWrite, u.CostNanoUSD)
	if u.Details != nil {
		b = packed.AppendString(b, string(appendDetails(nil, u.Details)))
	}
	return b
}

// ReadUsage reads a value of [AppendUsage].
func ReadUsage(d *packed.Decoder) quota.Usage {
	flags := d.ReadInt()
	u := quota.Usage{
		Unsplit: d.ReadInt(), Input: d.ReadInt(), Output: d.ReadInt(), CacheRead: d.ReadInt(), CacheWrite: d.ReadInt(), CostNanoUSD: d.ReadInt(),
		CostGiven: flags&1 != 0, Estimated: flags&2 != 0, Unpriced: flags&4 != 0,
	}
	if hasDetails := flags&8 != 0; hasDetails {
		u.Details, _ = decodeDetails(d.ReadBytes(d.ReadInt())) // AppendUsage wrote it, so it is valid.
	}
	return u
}

// PackedReservation is a reservation that has only its first event, in a seventh of the
// memory of a [quota.Reservation]. It is never stored.
type PackedReservation []byte

// PackReservation packs a reserve event, except for its ID, RequestID, Metadata and Allocations.
func PackReservation(e *quota.Event) PackedReservation {
	hasParent := e.Parent != quota.ID{}
	b := packed.AppendBool(AppendUsage(packed.AppendInts(make([]byte, 0, 512), int64(e.At), int64(e.ExpiresAt)), &e.Usage), hasParent)
	if hasParent {
		b = append(b, e.Parent[:]...)
	}
	b = packed.AppendInts(packed.AppendString(packed.AppendString(b, e.User), e.Actor), int64(len(e.Labels)))
	for name, value := range e.Labels {
		b = packed.AppendString(packed.AppendString(b, name), value)
	}
	return append(PackedReservation(nil), appendTerms(b, &e.PricesAndHolds, e.User)...)
}

// Unpack returns the reservation, with the given id.
func (p PackedReservation) Unpack(id quota.ID) *quota.Reservation {
	d := packed.Decoder{Rest: p}
	e := quota.Event{ID: id, Kind: quota.EventReserve, At: dbtime.Time(d.ReadInt()), ExpiresAt: dbtime.Time(d.ReadInt()), Usage: ReadUsage(&d)}
	if hasParent := d.ReadBool(); hasParent {
		copy(e.Parent[:], d.ReadBytes(int64(len(e.Parent))))
	}
	text := string(p) // All the strings share this one allocation.
	e.User, e.Actor = d.ReadSubstring(text), d.ReadSubstring(text)
	if labelCount := d.ReadInt(); labelCount > 0 {
		e.Labels = make(map[string]string, labelCount)
		for range labelCount {
			name := d.ReadSubstring(text)
			e.Labels[name] = d.ReadSubstring(text)
		}
	}
	e.PricesAndHolds, _ = unpackTerms(d.Rest, e.User) // PackReservation wrote it, so it is valid.
	r := new(quota.Reservation)
	r.Apply(&e)
	return r
}
