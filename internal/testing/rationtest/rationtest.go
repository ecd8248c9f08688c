// Package rationtest runs real replicas on a fresh database, with a clock that
// is stopped until the test advances it. The test binary needs
//
//	func TestMain(m *testing.M) { os.Exit(pgtest.Main(m)) }
package rationtest

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/server"
)

// The secrets of the keys named "backend", "analyst", "support" and "operator".
const (
	CallerKey  = "caller-secret-for-tests"
	ViewerKey  = "viewer-secret-for-tests"
	BillingKey = "billing-secret-for-tests"
	AdminKey   = "admin-secret-for-tests"
)

// Service is a database and its replicas. All are stopped when the test ends.
type Service struct {
	URL      string
	DB       *pgxpool.Pool
	Store    *store.Store
	Replicas []*server.Server

	t       testing.TB
	configs []server.Config
}

// Start runs one replica at [StartTime], and applies policyYAML unless it is empty. Each configure
// function may change the replica's configuration.
func Start(t testing.TB, policyYAML string, configure ...func(*server.Config)) *Service {
	t.Helper()
	s := New(t, pgtest.CopyDatabase(t, migrate), policyYAML)
	s.AddReplica(configure...)
	return s
}

func migrate(ctx context.Context, url string) error {
	st, err := store.Open(ctx, url, "")
	if err != nil {
		return err
	}
	defer st.Close()
	_, err = st.Migrate(ctx)
	return err
}

// New prepares the database at url as [Start] does, with no replica yet.
func New(t testing.TB, url, policyYAML string) *Service {
	t.Helper()
	s := &Service{t: t, URL: url}
	var err error
	s.Store, err = store.Open(t.Context(), url, "")
	s.requireNoError(err)
	t.Cleanup(s.Store.Close)
	s.DB, err = pgxpool.New(t.Context(), url)
	s.requireNoError(err)
	t.Cleanup(s.DB.Close)

	_, err = s.Store.Migrate(t.Context())
	s.requireNoError(err)
	s.SetTime(StartTime)
	if policyYAML != "" {
		s.ApplyPolicy(policyYAML)
	}
	return s
}

// AddReplica starts another replica, and returns its index.
func (s *Service) AddReplica(configure ...func(*server.Config)) int {
	s.t.Helper()
	keys, err := apikey.Parse(apikey.Entries{
		apikey.Caller: {"backend:" + CallerKey}, apikey.Viewer: {"analyst:" + ViewerKey},
		apikey.Billing: {"support:" + BillingKey}, apikey.Admin: {"operator:" + AdminKey},
	})
	s.requireNoError(err)
	config := server.Config{
		DatabaseURL: s.URL, GRPCAddr: "127.0.0.1:0", HTTPAddr: "127.0.0.1:0", Keys: keys,
		Log: slog.New(slog.NewTextHandler(s.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	for _, f := range configure {
		f(&config)
	}
	n := len(s.Replicas)
	s.Replicas, s.configs = append(s.Replicas, nil), append(s.configs, config)
	s.RestartReplica(n)
	s.configs[n].GRPCAddr, s.configs[n].HTTPAddr = s.Replicas[n].GetGRPCAddr(), s.Replicas[n].GetHTTPAddr()
	s.t.Cleanup(func() { s.StopReplica(n) })
	return n
}

// StopReplica stops replica immediately, and closes its connections.
func (s *Service) StopReplica(replica int) {
	if r := s.Replicas[replica]; r != nil {
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		r.Shutdown(ctx)
	}
}

// RestartReplica stops a replica if it is running, and starts it on the same addresses.
func (s *Service) RestartReplica(replica int) {
	s.t.Helper()
	s.StopReplica(replica)
	r, err := server.Start(s.t.Context(), s.configs[replica])
	s.requireNoError(err)
	s.Replicas[replica] = r
}

// ApplyPolicy stores policyYAML as the current policy.
func (s *Service) ApplyPolicy(policyYAML string) {
	s.t.Helper()
	p, err := policy.Parse("policy.yaml", []byte(policyYAML))
	s.requireNoError(err)
	_, err = s.Store.ApplyPolicy(s.t.Context(), p, "operator", false)
	s.requireNoError(err)
}

// WaitUntil polls condition until it is true. After 30 s it fails the test with description.
func (s *Service) WaitUntil(description string, condition func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatalf("timed out waiting until %s", description)
		}
	}
}

func (s *Service) requireNoError(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}
