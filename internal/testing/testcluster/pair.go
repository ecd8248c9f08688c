package testcluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/testing/netfault"
)

// Pair is a primary Postgres and its synchronous standby, with a database owned by a role that is
// not a superuser. Every connection goes through a proxy, which keeps its address when a server
// restarts.
type Pair struct {
	// ReplicationProxy forwards the WAL to the standby.
	ReplicationProxy *netfault.Proxy

	dir      string
	settings map[string]string
	password string
	servers  [2]*localpg.Postgres
	primary  int
	gateways []*Gateway
}

// Gateway is one client's proxies to both servers.
type Gateway struct {
	URL     string // names both hosts
	Proxies [2]*netfault.Proxy
}

// StartPair creates and starts both servers in dir.
func StartPair(ctx context.Context, dir string, settings map[string]string) (_ *Pair, err error) {
	p := &Pair{dir: dir, password: rand.Text(), settings: map[string]string{
		"wal_keep_size": "256MB", "wal_retrieve_retry_interval": "50ms",
		"dynamic_shared_memory_type": "mmap", // so that a killed server leaves nothing outside dir
	}}
	maps.Copy(p.settings, settings)
	if p.ReplicationProxy, err = netfault.Listen(ctx, ""); err != nil {
		return nil, err
	}
	if err = p.RestartPrimary(ctx); err == nil {
		err = execStatements(ctx, p.GetPrimary(), "CREATE ROLE app LOGIN PASSWORD '"+p.password+"'", "CREATE DATABASE app OWNER app")
	}
	if err == nil {
		err = p.ReplaceStandby(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, p.Stop())
	}
	return p, nil
}

// NewGateway starts a gateway, which [Pair.Stop] closes.
func (p *Pair) NewGateway(ctx context.Context) (_ *Gateway, err error) {
	gateway := new(Gateway)
	for i := range gateway.Proxies {
		if gateway.Proxies[i], err = netfault.Listen(ctx, ""); err != nil {
			return nil, err
		}
	}
	gateway.URL = fmt.Sprintf("postgres://app:%s@%s,%s/app?sslmode=disable", p.password, gateway.Proxies[0].Addr(), gateway.Proxies[1].Addr())
	p.gateways = append(p.gateways, gateway)
	p.updateProxyTargets()
	return gateway, nil
}

// GetPrimary returns the server that accepts writes.
func (p *Pair) GetPrimary() *localpg.Postgres { return p.servers[p.primary] }

// GetPrimaryDir returns the directory of the primary's files.
func (p *Pair) GetPrimaryDir() string { return p.getServerDir(p.primary) }

// GetPrimaryProxy returns the proxy of gateway that forwards to the primary.
func (p *Pair) GetPrimaryProxy(gateway *Gateway) *netfault.Proxy { return gateway.Proxies[p.primary] }

// ExecOnPrimary runs statements on the primary, as its superuser.
func (p *Pair) ExecOnPrimary(ctx context.Context, statements ...string) error {
	return execStatements(ctx, p.GetPrimary(), statements...)
}

// RestartPrimary stops the primary if it is running, and starts it.
func (p *Pair) RestartPrimary(ctx context.Context) error {
	if err := p.stop(p.primary); err != nil {
		return err
	}
	return p.start(ctx, p.primary)
}

// PromoteStandby makes the standby the primary, with no standby of its own. It leaves the
// old primary as it is.
func (p *Pair) PromoteStandby(ctx context.Context) error {
	p.primary = 1 - p.primary
	p.updateProxyTargets()
	return p.ExecOnPrimary(ctx, "ALTER SYSTEM RESET synchronous_standby_names", "SELECT pg_reload_conf()", "SELECT pg_promote()")
}

// ReplaceStandby makes the other server a fresh copy of the primary, and returns once
// it has every commit and each new one waits for it.
func (p *Pair) ReplaceStandby(ctx context.Context) error {
	standby := 1 - p.primary
	if err := errors.Join(p.stop(standby), os.RemoveAll(p.getServerDir(standby))); err != nil {
		return err
	}
	_, port, _ := net.SplitHostPort(p.ReplicationProxy.Addr())
	if err := p.GetPrimary().Backup(ctx, p.getServerDir(standby), "--write-recovery-conf", "--no-sync", "--no-manifest", "--port="+port); err != nil {
		return err
	}
	if err := p.start(ctx, standby); err != nil {
		return err
	}
	if err := p.ExecOnPrimary(ctx, "ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"); err != nil {
		return err
	}
	// The checkpointer process enables synchronous replication for the sessions, so CHECKPOINT makes
	// sure that it has reloaded the setting.
	return p.ExecOnPrimary(ctx, `DO $$ BEGIN
		WHILE NOT EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming') LOOP
			PERFORM pg_sleep(0.01), pg_stat_clear_snapshot();
		END LOOP; END $$`,
		"CHECKPOINT", "SET synchronous_commit = on", "SELECT pg_logical_emit_message(true, 'testcluster', '')")
}

// Stop ends both servers and all the proxies.
func (p *Pair) Stop() error {
	p.ReplicationProxy.Close()
	for _, gateway := range p.gateways {
		gateway.Proxies[0].Close()
		gateway.Proxies[1].Close()
	}
	return errors.Join(p.stop(0), p.stop(1))
}

func (p *Pair) getServerDir(i int) string { return filepath.Join(p.dir, strconv.Itoa(i)) }

func (p *Pair) start(ctx context.Context, i int) (err error) {
	p.servers[i], err = localpg.Start(ctx, localpg.Options{Dir: p.getServerDir(i), Settings: p.settings})
	p.updateProxyTargets()
	return err
}

func (p *Pair) stop(i int) error {
	server := p.servers[i]
	if server == nil {
		return nil
	}
	p.servers[i] = nil
	p.updateProxyTargets()
	return server.Stop()
}

func (p *Pair) updateProxyTargets() {
	var addrs [2]string
	for i, server := range p.servers {
		if server != nil {
			addrs[i] = net.JoinHostPort("127.0.0.1", strconv.Itoa(server.Port()))
		}
		for _, gateway := range p.gateways {
			gateway.Proxies[i].SetTarget(addrs[i])
		}
	}
	p.ReplicationProxy.SetTarget(addrs[p.primary])
}

func execStatements(ctx context.Context, server *localpg.Postgres, statements ...string) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	conn, err := pgx.Connect(ctx, server.URL())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	for _, statement := range statements {
		if _, err := conn.Exec(ctx, statement); err != nil {
			first, _, _ := strings.Cut(statement, "'") // Omit any password from the error.
			return fmt.Errorf("%s: %w", first, err)
		}
	}
	return nil
}
