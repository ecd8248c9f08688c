// Package apikey parses the API keys of a replica, and maps the secret of a request to an
// identity. It keeps only the SHA-256 digests of secrets, and the keys can be replaced while
// the replica serves requests.
package apikey

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/ration/ration/internal/quota"
)

// Role is what a key is for. Each role is one bit, so a Role can also be a set of roles.
type Role uint8

// The roles. Package grpcapi has the table of what each may call.
const (
	Caller Role = 1 << iota
	Viewer
	Billing
	Admin
)

// String returns the name of a role, or a list such as "billing or admin".
func (r Role) String() string {
	var names []string
	for i, name := range [...]string{"caller", "viewer", "billing", "admin"} {
		if r&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, " or ")
}

// Identity is the name and the role of a key.
type Identity struct {
	Name string // recorded as the caller or actor
	Role Role
}

// minSecretLength makes guessing a random secret impractical.
const minSecretLength = 16

// Keys is the set of accepted keys. The zero value accepts none. Copies share their
// table, so [Keys.Replace] changes them all.
type Keys struct {
	table  *atomic.Pointer[keyTable]
	isOpen bool
}

// keyTable maps a secret's digest to its identity, so the duration of a lookup reveals nothing about the secret.
type keyTable map[[sha256.Size]byte]Identity

// AllowAll accepts every request as the admin "dev". Use it only on a loopback address.
func AllowAll() Keys { return Keys{isOpen: true} }

// Entries has the keys of each role, as name:secret.
type Entries map[Role][]string

// Parse requires a caller key and an admin key. Several entries may have one name, so that a
// secret can be rotated. Errors never quote a secret.
func Parse(entries Entries) (Keys, error) {
	table := keyTable{}
	for role := Caller; role <= Admin; role <<= 1 {
		if err := table.addEntries(entries[role], role); err != nil {
			return Keys{}, fmt.Errorf("%v keys: %w", role, err)
		}
	}
	return newKeys(table), nil
}

// ParseCallers returns a set that has only caller keys, for the proxy's backends.
func ParseCallers(entries []string) (Keys, error) {
	table := keyTable{}
	return newKeys(table), table.addEntries(entries, Caller)
}

func newKeys(table keyTable) Keys {
	keys := Keys{table: new(atomic.Pointer[keyTable])}
	keys.table.Store(&table)
	return keys
}

// Replace atomically gives k the entries of next. Both must come from [Parse].
func (k Keys) Replace(next Keys) { k.table.Store(next.loadTable()) }

// Version is comparable, and changes with each [Keys.Replace].
type Version struct{ table *keyTable }

// GetVersion returns the version of the current entries.
func (k Keys) GetVersion() Version { return Version{k.loadTable()} }

// loadTable returns nil unless k comes from [Parse].
func (k Keys) loadTable() *keyTable {
	if k.table == nil {
		return nil
	}
	return k.table.Load()
}

func (t keyTable) addEntries(entries []string, role Role) error {
	if len(entries) == 0 && role&(Caller|Admin) != 0 {
		return errors.New("give at least one, as name:secret")
	}
	for i, entry := range entries {
		name, secret, _ := strings.Cut(entry, ":")
		name, secret = strings.TrimSpace(name), strings.TrimSpace(secret)
		if secret == "" || quota.CheckText("name", name, true) != nil {
			return fmt.Errorf("entry %d is not name:secret", i+1)
		}
		// gRPC metadata values must be printable ASCII.
		if strings.ContainsFunc(secret, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return fmt.Errorf("the secret of entry %d may have only ASCII letters, digits and punctuation", i+1)
		}
		if len(secret) < minSecretLength {
			return fmt.Errorf("the secret of entry %d is shorter than %d characters: generate one with `openssl rand -hex 32`", i+1, minSecretLength)
		}
		digest, identity := sha256.Sum256([]byte(secret)), Identity{name, role}
		if other, exists := t[digest]; exists && other != identity {
			return fmt.Errorf("entry %d has the same secret as another key: give each its own", i+1)
		}
		t[digest] = identity
	}
	return nil
}

// IsOpen reports whether no key is needed.
func (k Keys) IsOpen() bool { return k.isOpen }

// GetIdentity returns the identity of secret, and whether the secret is accepted.
func (k Keys) GetIdentity(secret string) (Identity, bool) {
	if k.isOpen {
		return Identity{Name: "dev", Role: Admin}, true
	}
	table := k.loadTable()
	if table == nil {
		return Identity{}, false
	}
	identity, ok := (*table)[sha256.Sum256([]byte(secret))]
	return identity, ok
}
