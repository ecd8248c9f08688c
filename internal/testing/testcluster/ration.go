package testcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/store"
)

// The secrets of every replica.
const (
	CallerKey = "bench-caller-secret"
	AdminKey  = "bench-admin-secret"
)

// BuildRation compiles the ration command into dir, and returns its path.
func BuildRation(ctx context.Context, dir string) (string, error) {
	root, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", "github.com/ration/ration").Output()
	if err != nil {
		return "", fmt.Errorf("find the source (run this inside it): %w", err)
	}
	binary := filepath.Join(dir, "ration")
	build := exec.CommandContext(ctx, "go", "build", "-o", binary, "./cmd/ration")
	build.Dir, build.Stderr = string(root[:len(root)-1]), os.Stderr
	return binary, build.Run()
}

// StartDatabase runs Postgres in dir with its default settings, fsync included, and calls
// [InstallSchema].
func StartDatabase(ctx context.Context, dir, policyYAML string) (*localpg.Postgres, error) {
	pg, err := localpg.Start(ctx, localpg.Options{Dir: dir})
	if err != nil {
		return nil, err
	}
	if err := InstallSchema(ctx, pg.URL(), policyYAML); err != nil {
		return nil, errors.Join(err, pg.Stop())
	}
	return pg, nil
}

// InstallSchema migrates the database at url, and applies policyYAML.
func InstallSchema(ctx context.Context, url, policyYAML string) error {
	p, err := policy.Parse("policy.yaml", []byte(policyYAML))
	if err != nil {
		return err
	}
	st, err := store.Open(ctx, url, "")
	if err != nil {
		return err
	}
	defer st.Close()
	if _, err = st.Migrate(ctx); err == nil {
		_, err = st.ApplyPolicy(ctx, p, "bench", false)
	}
	return err
}

// Replica is a `ration serve`. Its Addr is that of gRPC.
type Replica struct {
	*Process
	HTTPAddr string
}

// StartReplica runs `ration serve` on its default flags, but with no drain delay.
// An empty grpcAddr picks one.
func StartReplica(ctx context.Context, binary, databaseURL, grpcAddr string) (*Replica, error) {
	return retryOnTakenPort(func() (*Replica, error) { return startReplicaOnce(ctx, binary, databaseURL, grpcAddr) })
}

func startReplicaOnce(ctx context.Context, binary, databaseURL, grpcAddr string) (*Replica, error) {
	httpAddr, err := FindFreeAddr(ctx)
	if err == nil && grpcAddr == "" {
		grpcAddr, err = FindFreeAddr(ctx)
	}
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, binary, "serve", "--grpc-addr", grpcAddr, "--http-addr", httpAddr)
	cmd.Env = append(os.Environ(), "RATION_DRAIN_DELAY=0s",
		"RATION_DATABASE_URL="+databaseURL, "RATION_CALLER_KEYS=bench:"+CallerKey, "RATION_ADMIN_KEYS=bench:"+AdminKey)
	process, err := StartProcess(ctx, cmd, "tcp", grpcAddr)
	if err != nil {
		return nil, err
	}
	return &Replica{process, httpAddr}, nil
}
