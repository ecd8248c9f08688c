// Package pgpool opens and keeps the connections to Postgres. It adds three things to the
// pool of pgx: it keeps working on its open connections while Postgres refuses new ones, it
// drops only the unusable connections after a failure, and it reads a database URL as libpq
// does, without quoting a password in an error.
package pgpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/sleep"
)

// ApplicationName is the application_name of every connection.
const ApplicationName = "ration"

const (
	// defaultMaxConns is enough for two workers, the periodic tasks and operators' requests,
	// beside the half that may wait for a synchronous standby. The pool opens only those that it needs.
	defaultMaxConns = 12

	connectTimeout = 2 * time.Second
	pingTimeout    = time.Second
	// probeTimeout allows for one host of the URL that does not answer.
	probeTimeout = 2 * connectTimeout
	// closeTimeout bounds each of the two steps that pgx takes on a failed connection: sending
	// a cancel request, and waiting for the server to close the socket. pgx allows them 15 s,
	// during which the connection occupies its slot, so a network that drops packets would
	// leave the pool full long after Postgres was reachable again.
	closeTimeout = 500 * time.Millisecond

	// refusalBackoff is how long no connection is opened after Postgres has refused one.
	refusalBackoff = time.Second
	// idlePollInterval is how often the first waiter looks for an idle connection meanwhile.
	idlePollInterval = time.Millisecond
)

// Pool is a pgx pool that keeps working on the connections that it has while
// Postgres refuses new ones, as when max_connections is reached. An acquisition that is
// refused waits for one of those in FIFO order, where pgx would fail it. After a failure,
// the pool drops only the connections that are unusable: see [Pool.StartRevalidation].
type Pool struct {
	*pgxpool.Pool
	url        string
	connConfig atomic.Pointer[pgx.ConnConfig] // from the latest successful parse of url

	// acceptsStandby is set from an Open that finds no primary until the first revalidation.
	acceptsStandby atomic.Bool

	refusedAt   atomic.Pointer[time.Time] // of the latest refusal; nil before the first
	waiterQueue *semaphore.Weighted

	servers      sync.Map                      // set of the identities of the servers connected to since the last reset
	revalidation atomic.Pointer[chan struct{}] // closed when the running revalidation ends; nil if none runs
	stop         context.CancelFunc
	stopped      context.Context
}

// Open connects to the database at url, which may also be a keyword/value string. If it finds
// only a read-only server, it connects to that: see [Pool.IsOnStandby].
func Open(ctx context.Context, url string) (*Pool, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = defaultMaxConns
	}
	if !strings.Contains(url, "pool_max_conn_lifetime") {
		config.MaxConnLifetime = 0 // Another client can take the slot of a connection that is closed for its age.
	}
	// pgx pings an idle connection in the background, and would wait for ever on a network that drops
	// packets. The connection would keep its slot, and Close would not return.
	config.PingTimeout = cmp.Or(config.PingTimeout, probeTimeout)
	p := &Pool{url: url, waiterQueue: semaphore.NewWeighted(1)}
	p.connConfig.Store(config.ConnConfig.Copy())
	config.ConnConfig.Tracer = acquireGate{p}
	config.BeforeConnect, config.AfterConnect, config.BeforeClose = p.configureConnection, p.registerConnection, boundClose
	if p.Pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return nil, fmt.Errorf("connect to Postgres: %w", err)
	}
	p.stopped, p.stop = context.WithCancel(context.WithoutCancel(ctx))
	if err = p.Ping(ctx); errors.Is(err, pgconn.ErrReadOnlyConnection) {
		p.acceptsStandby.Store(true)
		err = p.Ping(ctx)
	}
	if err != nil {
		p.Close()
		if strings.Contains(err.Error(), "server refused TLS") && !strings.Contains(url, "sslmode") {
			err = fmt.Errorf("%w\nTLS is required beyond loopback: enable it in Postgres, or add sslmode=disable to the database URL", err)
		}
		return nil, fmt.Errorf("connect to Postgres: %w", err)
	}
	return p, nil
}

// IsOnStandby reports whether [Open] found no server that accepts writes. From the first
// [Pool.StartRevalidation] on it is false, and the pool connects only to such a server.
func (p *Pool) IsOnStandby() bool { return p.acceptsStandby.Load() }

// configureConnection overwrites conn from the URL. Parsing it for each connection picks
// up changes to its passfile, service file and certificates. If one of those files has
// become unreadable, the previous settings are used.
func (p *Pool) configureConnection(_ context.Context, conn *pgx.ConnConfig) error {
	if config, err := parseURL(p.url); err == nil {
		p.connConfig.Store(config.ConnConfig)
	}
	*conn = *p.connConfig.Load().Copy()
	conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	conn.OnNotice = pgpipeline.HandleNotice
	conn.RuntimeParams["application_name"] = ApplicationName
	conn.RuntimeParams["client_encoding"] = "UTF8"
	if p.acceptsStandby.Load() {
		conn.ValidateConnect = nil
	} else if conn.ValidateConnect == nil {
		conn.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	}
	if conn.ConnectTimeout == 0 {
		conn.ConnectTimeout = connectTimeout
	}
	boundCancelRequests(conn)
	return nil
}

func (p *Pool) registerConnection(ctx context.Context, conn *pgx.Conn) error {
	server, err := identifyServer(ctx, conn)
	if err != nil {
		return err
	}
	p.servers.Store(server, nil)
	var (
		backendPID uint32
		encoding   string
	)
	const query = "SELECT pg_backend_pid(), current_setting('server_encoding')"
	if err := conn.QueryRow(ctx, query, pgx.QueryExecModeExec).Scan(&backendPID, &encoding); err != nil {
		return err
	}
	if encoding != "UTF8" {
		return fmt.Errorf("the database's encoding is %s, which cannot hold every user's name: "+
			"make one with CREATE DATABASE ... ENCODING 'UTF8' TEMPLATE template0", encoding)
	}
	return pgpipeline.StartSession(ctx, conn, backendPID)
}

// Close waits for the connections in use, and closes them all.
func (p *Pool) Close() {
	p.stop()
	p.waitForRevalidation(context.Background())
	p.Pool.Close()
}

// isRefusal reports whether err is a running Postgres rejecting a new connection, with
// too_many_connections or a code of the class invalid_authorization_specification.
func isRefusal(err error) bool {
	if _, connecting := errors.AsType[*pgconn.ConnectError](err); !connecting {
		return false
	}
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (pgErr.Code == "53300" || strings.HasPrefix(pgErr.Code, "28"))
}

// shouldWait reports whether every connection is in use and a new one was refused within refusalBackoff.
func (p *Pool) shouldWait() bool {
	if !p.isInBackoff() {
		return false
	}
	stat := p.Stat()
	return stat.IdleConns() == 0 && stat.AcquiredConns() > 0
}

func (p *Pool) isInBackoff() bool {
	refusedAt := p.refusedAt.Load()
	return refusedAt != nil && time.Since(*refusedAt) < refusalBackoff
}

// acquireGate delays acquisitions. A tracer is the only hook that pgxpool calls before each one.
type acquireGate struct{ pool *Pool }

type queuedKey struct{}

func (g acquireGate) TraceAcquireStart(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireStartData) context.Context {
	g.pool.waitForRevalidation(ctx)
	if !g.pool.isInBackoff() || g.pool.waiterQueue.Acquire(ctx, 1) != nil {
		return ctx
	}
	for ctx.Err() == nil && g.pool.shouldWait() {
		sleep.For(ctx, idlePollInterval)
	}
	return context.WithValue(ctx, queuedKey{}, true)
}

func (g acquireGate) TraceAcquireEnd(ctx context.Context, _ *pgxpool.Pool, data pgxpool.TraceAcquireEndData) {
	if isRefusal(data.Err) {
		g.pool.refusedAt.Store(new(time.Now()))
	}
	if ctx.Value(queuedKey{}) != nil {
		g.pool.waiterQueue.Release(1)
	}
}

func (acquireGate) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (acquireGate) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

// retryRefused repeats attempt while it is refused a new connection and p has others.
// A refused attempt has sent no statement, and acquireGate delays the next.
func retryRefused[T any](p *Pool, attempt func() (T, error)) (T, error) {
	for {
		result, err := attempt()
		if !isRefusal(err) {
			return result, err
		}
		if stat := p.Stat(); stat.IdleConns()+stat.AcquiredConns() == 0 {
			return result, err
		}
	}
}

// Acquire is [pgxpool.Pool.Acquire] with retryRefused.
func (p *Pool) Acquire(ctx context.Context) (*pgxpool.Conn, error) {
	conn, err := retryRefused(p, func() (*pgxpool.Conn, error) { return p.Pool.Acquire(ctx) })
	if err == nil {
		_ = pgpipeline.TakeReplicationError(conn) // It would be about a commit of the previous user.
	}
	return conn, err
}

// AcquireFunc is [pgxpool.Pool.AcquireFunc] with retryRefused.
func (p *Pool) AcquireFunc(ctx context.Context, use func(*pgxpool.Conn) error) error {
	conn, err := p.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	return use(conn)
}

// Begin is [pgxpool.Pool.Begin] with retryRefused.
func (p *Pool) Begin(ctx context.Context) (pgx.Tx, error) {
	return p.BeginTx(ctx, pgx.TxOptions{})
}

// BeginTx is [pgxpool.Pool.BeginTx] with retryRefused.
func (p *Pool) BeginTx(ctx context.Context, options pgx.TxOptions) (pgx.Tx, error) {
	return retryRefused(p, func() (pgx.Tx, error) { return p.Pool.BeginTx(ctx, options) })
}

// Exec is [pgxpool.Pool.Exec] with retryRefused.
func (p *Pool) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	return retryRefused(p, func() (pgconn.CommandTag, error) { return p.Pool.Exec(ctx, sql, args...) })
}

// Query is [pgxpool.Pool.Query] with retryRefused.
func (p *Pool) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return retryRefused(p, func() (pgx.Rows, error) { return p.Pool.Query(ctx, sql, args...) })
}

// QueryRow sends the query when the row is scanned.
func (p *Pool) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return scanFunc(func(targets ...any) error {
		_, err := retryRefused(p, func() (any, error) { return nil, p.Pool.QueryRow(ctx, sql, args...).Scan(targets...) })
		return err
	})
}

type scanFunc func(targets ...any) error

func (f scanFunc) Scan(targets ...any) error { return f(targets...) }

// StartRevalidation runs revalidate in the background, unless it is running already.
// Acquisitions wait until it ends.
func (p *Pool) StartRevalidation() {
	p.acceptsStandby.Store(false)
	done := make(chan struct{})
	if p.revalidation.CompareAndSwap(nil, &done) {
		go func() {
			defer close(done)
			defer p.revalidation.Store(nil)
			p.revalidate(p.stopped)
		}()
	}
}

func (p *Pool) waitForRevalidation(ctx context.Context) {
	if done := p.revalidation.Load(); done != nil {
		select {
		case <-*done:
		case <-ctx.Done():
		}
	}
}

// revalidate closes the idle connections that fail a ping, and opens a probe connection.
// It keeps the remaining connections if the probe reaches the same server as they do, or is
// refused: their slots may be the only ones available. Otherwise it resets the pool, since
// they may lead to a former primary.
func (p *Pool) revalidate(ctx context.Context) {
	p.pingIdleConnections(ctx)
	if p.Stat().TotalConns() == 0 {
		p.servers.Clear()
		return
	}
	current, err := p.probeServer(ctx)
	if isRefusal(err) {
		return
	}
	stale := err != nil
	for server := range p.servers.Range {
		stale = stale || server != current
	}
	if stale {
		p.servers.Clear()
		p.Reset()
	}
}

func (p *Pool) pingIdleConnections(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	var pings sync.WaitGroup
	for _, conn := range p.AcquireAllIdle(ctx) {
		pings.Go(func() {
			if conn.Ping(ctx) == nil {
				conn.Release()
				return
			}
			// Hijack removes it from the pool's count at once, where Release does so asynchronously.
			failed := conn.Hijack()
			boundClose(failed)
			_ = failed.Close(ctx)
		})
	}
	pings.Wait()
}

// probeServer returns the identity of the server that a new connection reaches.
func (p *Pool) probeServer(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	config := new(pgx.ConnConfig)
	if err := p.configureConnection(ctx, config); err != nil {
		return "", err
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return "", err
	}
	defer conn.Close(ctx)
	defer boundClose(conn)
	return identifyServer(ctx, conn)
}

// identifyServer returns the start time of conn's server, to the microsecond, which tells
// servers apart even behind a proxy.
func identifyServer(ctx context.Context, conn *pgx.Conn) (identity string, err error) {
	err = conn.QueryRow(ctx, "SELECT extract(epoch FROM pg_postmaster_start_time())::text", pgx.QueryExecModeExec).Scan(&identity)
	return identity, err
}

// boundCancelRequests applies closeTimeout to the cancel requests of one connection.
func boundCancelRequests(config *pgx.ConnConfig) {
	var isConnected atomic.Bool // Any later dial is for a cancel request.
	config.AfterConnect = func(context.Context, *pgconn.PgConn) error {
		isConnected.Store(true)
		return nil
	}
	dial := config.DialFunc
	config.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if !isConnected.Load() {
			return dial(ctx, network, addr)
		}
		ctx, cancel := context.WithTimeout(ctx, closeTimeout)
		defer cancel()
		socket, err := dial(ctx, network, addr)
		if err == nil {
			closeAfterTimeout(socket)
		}
		return socket, err
	}
}

// boundClose applies closeTimeout to the closing of conn.
func boundClose(conn *pgx.Conn) { closeAfterTimeout(conn.PgConn().Conn()) }

func closeAfterTimeout(socket net.Conn) {
	time.AfterFunc(closeTimeout, func() { _ = socket.Close() }) // It is usually closed by then.
}
