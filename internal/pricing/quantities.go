// Package pricing computes the cost of a model call, exactly. It does no I/O and reads no clock.
//
//   - quantities.go has what a call uses: tokens by part and by kind, and other items.
//   - price.go has a model's price, with the rules that change it for some calls.
//   - table.go finds the price for a model's name.
//   - cost.go multiplies quantities by prices, and rounds the sum once.
package pricing

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// MaxCount is the highest count of tokens, or of one item, in a call.
const MaxCount = 1_000_000_000_000

// MaxAdditionalModels is the highest number of models that a call bills besides its main one.
const MaxAdditionalModels = 16

// Part is one of the four disjoint parts of a call's tokens.
type Part uint8

// The parts. Input excludes the tokens that were read from a cache or written to one.
const (
	Input Part = iota
	Output
	CacheRead
	CacheWrite

	PartCount = 4
)

// PartNames are the parts' keys in a policy, indexed by Part.
var PartNames = [PartCount]string{"input", "output", "cache_read", "cache_write"}

func (p Part) String() string { return PartNames[p] }

// Kind is a subset of one part's tokens that can have its own price. Kinds are disjoint: a
// cached audio token is an audio_cache_read, and is not also an audio_input.
type Kind struct {
	Name string // the key in a price and in Quantities.TokenDetails; it is stored, so it never changes
	Part Part
}

// Kinds lists every kind. A new kind needs only a line here.
var Kinds = []Kind{
	{"cache_write_1h", CacheWrite},
	{"cache_write_12h", CacheWrite},
	{"audio_input", Input},
	{"audio_output", Output},
	{"audio_cache_read", CacheRead},
	{"image_input", Input},
	{"image_output", Output},
	{"image_cache_read", CacheRead},
	{"video_input", Input},
	{"video_output", Output},
	{"video_cache_read", CacheRead},
	{"reasoning", Output},
}

// FindKind returns the kind called name.
func FindKind(name string) (_ Kind, found bool) {
	for _, kind := range Kinds {
		if kind.Name == name {
			return kind, true
		}
	}
	return Kind{}, false
}

// ListKindNames returns the names of [Kinds], in order.
func ListKindNames() []string {
	names := make([]string, len(Kinds))
	for i, kind := range Kinds {
		names[i] = kind.Name
	}
	return names
}

// Quantities is what one model used in a call. Every count must be from 0 to [MaxCount].
type Quantities struct {
	Unsplit      int64            // the total of tokens, if its parts are not known
	Tokens       [PartCount]int64 // indexed by Part
	TokenDetails map[string]int64 // by the name of a Kind: how many of its part's tokens are of that kind
	ItemCounts   map[string]int64 // by any name, such as web_search
}

// CheckTokenDetails returns an error if q.TokenDetails has an unknown kind or a negative count,
// or if the kinds of a part exceed it. The message continues the name of the field.
func (q *Quantities) CheckTokenDetails() error {
	if len(q.TokenDetails) == 0 {
		return nil
	}
	remaining := q.Tokens
	for _, name := range slices.Sorted(maps.Keys(q.TokenDetails)) {
		count := q.TokenDetails[name]
		kind, found := FindKind(name)
		switch {
		case !found:
			return fmt.Errorf("has the unknown kind %.64q: use one of %s", name, strings.Join(ListKindNames(), ", "))
		case count < 0:
			return fmt.Errorf("has %d for %s: a count cannot be negative", count, name)
		case count > remaining[kind.Part]:
			return fmt.Errorf("has %d for %s, so the kinds of %s_tokens add up to more than its %d: include them in %[3]s_tokens",
				count, name, kind.Part, q.Tokens[kind.Part])
		}
		remaining[kind.Part] -= count
	}
	return nil
}

// sumInput returns the count that a rule's threshold is compared with. Unsplit tokens may
// all be input, so they count.
func (q *Quantities) sumInput() int64 {
	return q.Unsplit + q.Tokens[Input] + q.Tokens[CacheRead] + q.Tokens[CacheWrite]
}
