//go:build linux

package faults

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/testing/netfault"
	"github.com/ration/ration/internal/testing/testcluster"
)

// This file runs the configuration in deploy/ on loopback: etcd, Patroni, Postgres and a replica
// in each of three regions. The first region is the home, and starts as the primary.

const (
	regionRoundTrip = 80 * time.Millisecond
	installCommand  = "apt-get install --no-install-recommends patroni python3-etcd etcd-server postgresql && systemctl disable --now patroni etcd"
)

// region is the processes of one region. Other regions reach each of them through a proxy.
type region struct {
	name                                 string
	etcd, patroni                        *testcluster.Process
	etcdAddr, etcdPeerAddr               string
	patroniAddr, postgresAddr            string
	etcdProxies                          []*netfault.Proxy // to the other regions' members
	patroniProxy, postgresProxy, gateway *netfault.Proxy   // gateway leads to the replica
}

// regionCluster is a cluster with no pair. Its replicas are in the order of regions.
type regionCluster struct {
	*cluster
	regions     [3]*region
	dir         string
	postgresBin string
	password    string
}

// newRegionCluster applies configEdits, which are pairs of old and new text, to deploy/patroni.yaml.
func newRegionCluster(t *testing.T, work workload, configEdits ...string) *regionCluster {
	t.Helper()
	c := &regionCluster{cluster: &cluster{t: t, workload: work}, password: rand.Text()}
	c.findPrograms()
	var err error
	c.dir, err = os.MkdirTemp("", "ration-regions-") //nolint:usetesting // Under root, Postgres cannot enter the parent of t.TempDir.
	c.requireNoError(err)
	t.Cleanup(func() { c.requireNoError(os.RemoveAll(c.dir)) })
	c.requireNoError(os.Chmod(c.dir, 0o777|os.ModeSticky))
	config := strings.NewReplacer(configEdits...).Replace(c.readDeployFile("patroni.yaml"))
	c.requireNoError(os.WriteFile(filepath.Join(c.dir, "patroni.yaml"), []byte(config), 0o644))

	for i, name := range []string{"us", "eu", "ap"} {
		c.regions[i] = &region{name: name, etcdAddr: c.findAddr(), etcdPeerAddr: c.findAddr(), patroniAddr: c.findAddr(), postgresAddr: c.findAddr()}
	}
	for _, r := range c.regions {
		c.startEtcd(r)
	}
	home := c.regions[0]
	c.startPatroni(home)
	c.waitUntil("the home region has the primary", func() bool { return c.hasRole(home, "primary") })
	for _, r := range c.regions[1:] {
		c.startPatroni(r)
	}
	c.waitForStandbys(home)
	c.installRation()
	return c
}

// findPrograms skips the test if a program is missing.
func (c *regionCluster) findPrograms() {
	c.t.Helper()
	_, patroniErr := exec.LookPath("patroni")
	_, etcdErr := exec.LookPath("etcd")
	dirs, _ := filepath.Glob("/usr/lib/postgresql/*/bin") // The pattern is valid.
	if bin := os.Getenv("RATION_POSTGRES_BIN"); bin != "" {
		dirs = []string{bin}
	}
	if patroniErr != nil || etcdErr != nil || len(dirs) == 0 {
		c.t.Skip("this test needs Patroni, etcd and Postgres; on Debian, run: " + installCommand)
	}
	c.postgresBin = slices.Max(dirs)
	var err error
	c.binary, err = buildBinary()
	c.requireNoError(err)
}

func (c *regionCluster) readDeployFile(name string) string {
	contents, err := os.ReadFile(filepath.Join("..", "..", "deploy", name))
	c.requireNoError(err)
	return string(contents)
}

func (c *regionCluster) findAddr() string {
	addr, err := testcluster.FindFreeAddr(c.t.Context())
	c.requireNoError(err)
	return addr
}

// startLink returns a proxy to target that adds regionRoundTrip.
func (c *regionCluster) startLink(target string) *netfault.Proxy {
	delay, err := testcluster.StartDelayProxy(context.WithoutCancel(c.t.Context()), target, regionRoundTrip)
	c.requireNoError(err)
	c.t.Cleanup(func() { _ = delay.Close() })
	return c.startProxy(delay.Addr().String())
}

func (c *regionCluster) startProxy(target string) *netfault.Proxy {
	proxy, err := netfault.Listen(c.t.Context(), target)
	c.requireNoError(err)
	c.t.Cleanup(proxy.Close)
	return proxy
}

// startProgram runs args with only PATH and env as its environment, and waits until it listens on addr.
func (c *regionCluster) startProgram(name, addr string, env []string, args ...string) *testcluster.Process {
	c.t.Helper()
	if os.Geteuid() == 0 { // Postgres refuses to run as root.
		args = append([]string{"setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups", "--pdeathsig=keep"}, args...)
	}
	cmd := exec.CommandContext(context.WithoutCancel(c.t.Context()), args[0], args[1:]...)
	cmd.Dir, cmd.Env = c.dir, slices.Concat(env, []string{"PATH=" + os.Getenv("PATH")})
	cmd.WaitDelay = time.Second // Postgres outlives Patroni, and inherits its output.
	process, err := testcluster.StartProcess(c.t.Context(), cmd, "tcp", addr)
	c.requireNoError(err)
	c.t.Cleanup(process.Kill)
	c.logOnFailure(name, process.GetLog)
	return process
}

func (c *regionCluster) startEtcd(r *region) {
	var members []string
	for _, member := range c.regions {
		members = append(members, member.name+"=http://"+member.etcdPeerAddr)
	}
	env := slices.DeleteFunc(strings.Split(c.readDeployFile("etcd.env"), "\n"), func(line string) bool { return !strings.HasPrefix(line, "ETCD_") })
	r.etcd = c.startProgram("etcd in "+r.name, r.etcdPeerAddr, append(env,
		"ETCD_NAME="+r.name, "ETCD_DATA_DIR="+filepath.Join(c.dir, "etcd-"+r.name), "ETCD_INITIAL_CLUSTER="+strings.Join(members, ","),
		"ETCD_LISTEN_PEER_URLS=http://"+r.etcdPeerAddr, "ETCD_INITIAL_ADVERTISE_PEER_URLS=http://"+r.etcdPeerAddr,
		"ETCD_LISTEN_CLIENT_URLS=http://"+r.etcdAddr, "ETCD_ADVERTISE_CLIENT_URLS=http://"+r.etcdAddr,
	), "etcd")
}

func (c *regionCluster) startPatroni(r *region) {
	etcdHosts := []string{r.etcdAddr}
	for _, other := range c.regions {
		if other != r {
			link := c.startLink(other.etcdAddr)
			r.etcdProxies, etcdHosts = append(r.etcdProxies, link), append(etcdHosts, link.Addr())
		}
	}
	r.patroniProxy, r.postgresProxy = c.startLink(r.patroniAddr), c.startLink(r.postgresAddr)
	dataDir := filepath.Join(c.dir, "postgres-"+r.name)
	c.t.Cleanup(func() { c.stopPostgres(dataDir) }) // This runs after Patroni has been killed.
	r.patroni = c.startProgram("Patroni in "+r.name, r.patroniAddr, []string{
		"PATRONI_NAME=" + r.name, "PATRONI_ETCD3_HOSTS=" + strings.Join(etcdHosts, ","),
		"PATRONI_RESTAPI_LISTEN=" + r.patroniAddr, "PATRONI_RESTAPI_CONNECT_ADDRESS=" + r.patroniProxy.Addr(),
		"PATRONI_RESTAPI_USERNAME=patroni", "PATRONI_RESTAPI_PASSWORD=" + c.password,
		"PATRONI_POSTGRESQL_LISTEN=" + r.postgresAddr, "PATRONI_POSTGRESQL_CONNECT_ADDRESS=" + r.postgresProxy.Addr(),
		"PATRONI_POSTGRESQL_DATA_DIR=" + dataDir, "PATRONI_POSTGRESQL_BIN_DIR=" + c.postgresBin, "PATRONI_POSTGRESQL_PGPASS=" + dataDir + ".pgpass",
		"PATRONI_SUPERUSER_PASSWORD=" + c.password, "PATRONI_REPLICATION_PASSWORD=" + c.password,
	}, "patroni", "patroni.yaml")
}

// stopPostgres ends the server in dataDir, if one is running.
func (c *regionCluster) stopPostgres(dataDir string) {
	contents, _ := os.ReadFile(filepath.Join(dataDir, "postmaster.pid"))
	firstLine, _, _ := strings.Cut(string(contents), "\n")
	if pid, _ := strconv.Atoi(firstLine); pid > 0 && syscall.Kill(pid, syscall.SIGQUIT) == nil {
		c.waitUntil("Postgres has exited", func() bool {
			_, err := os.Stat(filepath.Join(dataDir, "postmaster.pid"))
			return err != nil
		})
	}
}

// hasRole reports whether the Patroni of r answers 200 to the health check named role.
func (c *regionCluster) hasRole(r *region, role string) bool {
	request, err := http.NewRequestWithContext(c.t.Context(), http.MethodGet, "http://"+r.patroniAddr+"/"+role, http.NoBody)
	c.requireNoError(err)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}

func (c *regionCluster) buildURL(user, database string, regions ...*region) string {
	addrs := make([]string, len(regions))
	for i, r := range regions {
		addrs[i] = r.postgresAddr
	}
	return fmt.Sprintf("postgres://%s:%s@%s/%s?sslmode=disable", user, c.password, strings.Join(addrs, ","), database)
}

// runAsSuperuser runs sql in r, and reports whether it succeeded and affected or returned a row.
func (c *regionCluster) runAsSuperuser(r *region, sql string) (hasRow bool, err error) {
	conn, err := pgx.Connect(c.t.Context(), c.buildURL("postgres", "postgres", r))
	if err != nil {
		return false, err
	}
	defer conn.Close(c.t.Context())
	tag, err := conn.Exec(c.t.Context(), sql)
	return tag.RowsAffected() > 0, err
}

// isTrue reports whether Postgres in r is running, and condition holds there.
func (c *regionCluster) isTrue(r *region, condition string) bool {
	hasRow, _ := c.runAsSuperuser(r, "SELECT WHERE "+condition)
	return hasRow
}

// waitForStandbys waits until both other regions stream from primary, and until Patroni has chosen
// the synchronous one if it is configured to.
func (c *regionCluster) waitForStandbys(primary *region) {
	c.t.Helper()
	c.waitUntil("two standbys stream from "+primary.name, func() bool {
		return c.isTrue(primary, "(SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming' AND application_name <> 'pg_basebackup') = 2")
	})
	c.waitUntil("a standby is synchronous", func() bool {
		return c.isTrue(primary, "current_setting('synchronous_standby_names') = ''") ||
			slices.ContainsFunc(c.regions[:], func(r *region) bool { return c.hasRole(r, "synchronous") })
	})
}

// installRation migrates the database, and starts a replica in each region. Each connects only to
// its own region's Postgres.
func (c *regionCluster) installRation() {
	home := c.regions[0]
	c.requireNoError(getError(c.runAsSuperuser(home, "CREATE ROLE app LOGIN PASSWORD '"+c.password+"'")))
	c.requireNoError(getError(c.runAsSuperuser(home, "CREATE DATABASE app OWNER app")))
	c.requireNoError(c.runRation("migrate", "--database-url", c.buildURL("app", "app", home)))
	c.requireNoError(getError(c.runAsSuperuser(home, "CREATE ROLE marker")))
	for i, r := range c.regions {
		c.waitUntil(r.name+" has the schema", func() bool { return c.isTrue(r, "to_regrole('marker') IS NOT NULL") })
		r.gateway = c.startProxy("")
		c.replicas[i] = &replica{clientProxy: r.gateway, gateway: &testcluster.Gateway{URL: c.buildURL("app", "app", r)}}
		c.startReplica(c.replicas[i])
		c.t.Cleanup(c.replicas[i].Kill)
		c.logOnFailure("the replica in "+r.name, c.replicas[i].GetLog)
	}
	c.applyPolicy(c.buildPolicy())
	c.testGateway = &testcluster.Gateway{URL: c.buildURL("app", "app", c.regions[1:]...)}
}

// listHomeLinks returns the proxies between the home region and the others.
func (c *regionCluster) listHomeLinks() []*netfault.Proxy {
	home := c.regions[0]
	return append([]*netfault.Proxy{home.postgresProxy, home.patroniProxy, home.gateway}, home.etcdProxies...)
}

// cutOffHome drops all traffic between the home region and the others. Its Patroni, Postgres and
// replica keep running. Its etcd member is frozen, because a member has one address for all its
// peers; a member without a quorum answers no write either.
func (c *regionCluster) cutOffHome() {
	for _, link := range c.listHomeLinks() {
		link.DropTraffic()
	}
	c.requireNoError(c.regions[0].etcd.Signal(syscall.SIGSTOP))
}

func (c *regionCluster) reconnectHome() {
	c.requireNoError(c.regions[0].etcd.Signal(syscall.SIGCONT))
	for _, link := range c.listHomeLinks() {
		link.RestoreTraffic()
		link.CloseConnections()
	}
}
