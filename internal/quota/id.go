package quota

import (
	"bytes"
	"crypto/sha256"
	"strings"
	"uuid"
)

// ID names a reservation. It is derived from the user and the request id, so
// one index finds a reservation by either.
type ID [16]byte

// NewID returns the ID for a user's request id, or a new unique one if that is empty.
func NewID(user, requestID string) ID {
	if requestID == "" {
		return ID(uuid.NewV7())
	}
	var scratch [128]byte
	text := append(append(append(scratch[:0], user...), 0), requestID...)
	sum := sha256.Sum256(text)
	id := ID(sum[:16])
	// Keeping a UUIDv7's time first makes the index grow at its end. Random ids
	// cost a third of the rate, and twice the WAL, once it outgrows memory.
	if given, err := parseUUID(requestID); err == nil && given[6]>>4 == 7 {
		copy(id[:6], given[:6])
	}
	return id
}

// ParseID reads a reservation id from the named field of a request.
func ParseID(field, text string) (ID, error) {
	if err := CheckText(field, text, true); err != nil {
		return ID{}, err
	}
	id, err := parseUUID(text)
	if err != nil || id == uuid.Nil() {
		// Ids are opaque, so text of another form is reported like any unknown id.
		return ID{}, newNotFoundError(field)
	}
	return ID(id), nil
}

// parseUUID accepts more than uuid.Parse: "urn:uuid:" in any letter case, and any two
// bytes as the braces. Stored ids depend on which request ids parse, so that set is fixed.
func parseUUID(text string) (uuid.UUID, error) {
	const canonicalLength, urnPrefix = 36, "urn:uuid:"
	switch {
	case len(text) == canonicalLength+len("{}"):
		text = text[1 : 1+canonicalLength]
	case len(text) == canonicalLength+len(urnPrefix) && strings.EqualFold(text[:len(urnPrefix)], urnPrefix):
		text = text[len(urnPrefix):]
	}
	return uuid.Parse(text)
}

// String formats the ID as Postgres prints a uuid.
func (id ID) String() string { return uuid.UUID(id).String() }

// Compare orders IDs as Postgres orders uuids.
func (id ID) Compare(other ID) int { return bytes.Compare(id[:], other[:]) }
