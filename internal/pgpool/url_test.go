package pgpool

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
)

func TestMalformedURLIsRefusedWithoutQuotingIt(t *testing.T) {
	const url = "postgres://ann:hunter2@db.example/books?sslmode=require"
	for _, malformed := range []string{
		`"` + url + `"`, `'` + url + `'`, "<" + url + ">", "`" + url + "`", "\uFEFF" + url,
		"jdbc:" + url, "psql " + url, "DATABASE_URL=" + url, "dbname=" + url, "dbname='" + url + "'",
		"POSTGRES" + strings.TrimPrefix(url, "postgres"),
		"postgresql+psycopg" + strings.TrimPrefix(url, "postgres"),
		strings.TrimPrefix(url, "postgres://"),
		`"password=hunter2 host=db.example"`,
		"Host=db.example;Username=ann;Password=hunter2",
		"postgres://ann:x@hunter2?a=b@db.example/books",
		"postgres://ann:1/hunter2?a=b@db.example/books",
		"postgres://db.example/books?Password=hunter2",
		"postgres://db.example/books?sslmode=hunter2",
		"postgres://db.example/books?target_session_attrs=hunter2",
		"postgres://db.example/books?keepalives_idle=hunter2",
		" \n",
	} {
		_, err := parseURL(malformed)
		if err == nil {
			t.Errorf("%q was accepted", malformed)
		} else if text := err.Error(); strings.Contains(text, "hunter2") || strings.Contains(text, "db.example") {
			t.Errorf("the error for %q quotes it: %v", malformed, err)
		}
	}
}

func TestWellFormedURLIsAccepted(t *testing.T) {
	for _, url := range []string{
		" postgres://ann:hunter2@db.example/books\n",
		"postgresql://db.example/books?user=ann@example.com&password=a@b&application_name=a@b&search_path=public",
		"postgres://db.example/books?options=-c%20role%3Downer&citus.max_cached_conns_per_worker=2&TimeZone=UTC",
		"host=db.example dbname = books password='postgres://a b'",
	} {
		config, err := parseURL(url)
		if err != nil || config.ConnConfig.Host != "db.example" || config.ConnConfig.Database != "books" {
			t.Errorf("%q was not parsed as host db.example and database books: %v", url, err)
		}
	}
}

func TestPlaintextToAnotherHostMustBeRequested(t *testing.T) {
	for _, c := range []struct {
		url, environmentMode string
		expectedPlaintext    []string
	}{
		{"postgres://db.example/books", "", nil},
		{"postgres://db.example/books?sslmode=", "", nil},
		{"host=192.0.2.1", "", nil},
		{"host=localhost hostaddr=192.0.2.1", "", nil},
		{"postgres://db.example,localhost,192.0.2.1,[::1]/books", "", []string{"localhost", "::1"}},
		{"host=/run/postgresql", "", []string{"/run/postgresql"}},
		{"postgres://db.example/books?sslmode=disable", "", []string{"db.example"}},
		{"postgres://db.example/books?sslmode=allow", "", []string{"db.example"}},
		{"postgres://db.example/books?sslmode=prefer", "", []string{"db.example"}},
		{"host=db.example sslmode = 'prefer'", "", []string{"db.example"}},
		{"postgres://db.example/books", "prefer", []string{"db.example"}},
	} {
		t.Setenv("PGSSLMODE", c.environmentMode)
		config, err := parseURL(c.url)
		if err != nil {
			t.Fatal(err)
		}
		var plaintext []string
		first := &pgconn.FallbackConfig{Host: config.ConnConfig.Host, TLSConfig: config.ConnConfig.TLSConfig}
		for _, target := range append([]*pgconn.FallbackConfig{first}, config.ConnConfig.Fallbacks...) {
			if target.TLSConfig == nil {
				plaintext = append(plaintext, target.Host)
			}
		}
		if !slices.Equal(plaintext, c.expectedPlaintext) {
			t.Errorf("%s allows plaintext to %q, expected %q", c.url, plaintext, c.expectedPlaintext)
		}
	}
}

func TestUnsupportedSecurityParameterIsRefusedByName(t *testing.T) {
	for name, value := range map[string]string{"sslcrl": "a.crl", "requirepeer": "postgres", "gssencmode": "require"} {
		if _, err := parseURL(fmt.Sprintf("host=localhost %s=%s", name, value)); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s=%s: got %v, expected an error that names the parameter", name, value, err)
		}
	}
}
