package pgtest

import (
	"crypto/rand"
	"net/url"
	"testing"
)

// NewDatabaseWithSetRole is [NewDatabase] for a login that has no privileges of its own, and whose
// sessions start with SET role to the database's owner.
func NewDatabaseWithSetRole(t testing.TB) string {
	t.Helper()
	SkipOnCitus(t, "the workers have no password for a second role")
	s, login, password := getServer(t), newName(), rand.Text()
	s.exec(t, "CREATE ROLE "+login+" LOGIN NOINHERIT PASSWORD '"+password+"' ROLE CURRENT_USER")
	t.Cleanup(func() { s.exec(t, "DROP ROLE "+login) })
	u, err := url.Parse(NewDatabase(t))
	if err != nil {
		t.Fatalf("pgtest: %v", err)
	}
	s.exec(t, "GRANT "+u.User.Username()+" TO "+login)
	s.exec(t, "ALTER ROLE "+login+" SET role = "+u.User.Username())
	u.User = url.UserPassword(login, password)
	return u.String()
}
