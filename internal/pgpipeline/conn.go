// Package pgpipeline sends several statements to Postgres in one round trip, and lets
// several goroutines have a round trip in flight on one connection. Postgres then finds the
// next request waiting when it has committed one, and the two never wait for each other's
// row locks. The pipelines of pgx serve only one goroutine.
//
// A [Client] hands out a [Conn], on which [Conn.RoundTrip] runs a [Request]. Parameters and
// results are in Postgres's binary format, encoded without reflection: see request.go.
package pgpipeline

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgxpool"
)

// maxShareDuration is how long a connection accepts new users. A busy connection then
// returns to the pool, where other goroutines may be waiting for one.
const maxShareDuration = time.Second

var (
	// ErrNotReplicated means that a commit succeeded, but might not survive a failover.
	ErrNotReplicated = errors.New("the commit's wait for a synchronous standby was cancelled")
	// ErrPanicked means that a [RowHandler] panicked.
	ErrPanicked = errors.New("panic")
)

// Client hands out the connections of a pool, and shares one of them.
type Client struct {
	// Acquire takes a connection from a pool that calls [StartSession] and [HandleNotice].
	Acquire func(context.Context) (*pgxpool.Conn, error)
	// QualifyFunction returns the SQL name of a function that was passed to [Request.AddCall].
	QualifyFunction func(name string) string

	mu     sync.Mutex
	shared *Conn // nil if there is none
}

// Conn is a connection on which several goroutines can each have a request in flight.
type Conn struct {
	client     *Client
	pooled     *pgxpool.Conn
	pg         *pgconn.PgConn
	session    *session
	acquiredAt time.Time
	userCount  int // guarded by client.mu
	isAborted  atomic.Bool

	sendMu        sync.Mutex
	lastReplyRead chan struct{} // closed once the reply to the latest request has been read
}

// GetConn returns a connection, which the caller must release. If mayShare is set, other
// callers that set it may use the connection at the same time, so none may leave a
// transaction open between requests.
func (c *Client) GetConn(ctx context.Context, mayShare bool) (*Conn, error) {
	if mayShare {
		if conn := c.joinShared(); conn != nil {
			return conn, nil
		}
	}
	pooled, err := c.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	pg := pooled.Conn().PgConn()
	conn := &Conn{client: c, pooled: pooled, pg: pg, session: getSession(pg), acquiredAt: time.Now(), userCount: 1}
	// Some poolers reassign the backend after the first reply, and lose the later replies.
	if mayShare && conn.session.isDirect() {
		c.setShared(conn)
	}
	return conn, nil
}

// StopSharing makes the next [Client.GetConn] take a connection from the pool.
func (c *Client) StopSharing() { c.setShared(nil) }

func (c *Client) setShared(conn *Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shared = conn
}

func (c *Client) joinShared() *Conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	conn := c.shared
	if conn == nil || conn.userCount == 0 || conn.isAborted.Load() || time.Since(conn.acquiredAt) > maxShareDuration {
		return nil
	}
	conn.userCount++
	return conn
}

// Release ends the caller's use of c. The last user returns it to the pool.
func (c *Conn) Release(ctx context.Context) {
	c.client.mu.Lock()
	c.userCount--
	isLastUser := c.userCount == 0
	c.client.mu.Unlock()
	if !isLastUser {
		return
	}
	if c.isAborted.Load() {
		_ = c.pg.Close(ctx) // The pool drops a closed connection.
	}
	c.pooled.Release()
}

// Rollback ends the open transaction of a connection that is not shared. If that fails,
// the pool sees the open transaction and drops the connection.
func (c *Conn) Rollback(ctx context.Context) { _ = c.pg.Exec(ctx, "ROLLBACK").Close() }

// RowHandler receives each row of a reply, with the index of its statement in the request.
// The row is valid only during the call.
type RowHandler func(statementIndex int, row Row) error

// RoundTrip sends request and reads its reply, after the replies to earlier requests. If
// ctx ends first, it aborts the connection for all its users.
func (c *Conn) RoundTrip(ctx context.Context, request *Request, handle RowHandler) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	stopWatching := context.AfterFunc(ctx, c.abort)

	c.sendMu.Lock() // unlocked by send
	previousReplyRead, replyRead := c.lastReplyRead, make(chan struct{})
	defer close(replyRead)
	c.lastReplyRead = replyRead
	prepareCount := request.encode(c.session, c.client.QualifyFunction)
	var sender sync.WaitGroup
	if len(request.statements) > 1 {
		// Postgres stops reading the request while the rows of its first statement are not read.
		sender.Go(func() { c.send(request) })
	} else {
		c.send(request)
	}

	if previousReplyRead != nil {
		<-previousReplyRead
	}
	err := c.readReply(handle, prepareCount)
	sender.Wait()
	if !stopWatching() {
		c.abort() // The connection could otherwise be reused before the AfterFunc has run.
		if err != nil {
			return ctx.Err()
		}
	}
	return err
}

// send writes request and unlocks sendMu. A failure aborts the connection, so readReply reports it.
func (c *Conn) send(request *Request) {
	defer c.sendMu.Unlock()
	if _, err := c.pg.Conn().Write(request.messages); err != nil || request.err != nil {
		c.abort()
	}
}

// abort closes the socket, which fails every request in flight.
func (c *Conn) abort() {
	c.isAborted.Store(true)
	socket := c.pg.Conn()
	if tlsConn, ok := socket.(*tls.Conn); ok {
		socket = tlsConn.NetConn() // Closing tlsConn would block on sending close_notify.
	}
	_ = socket.Close() // It may be closed already.
}

// readReply reads the whole reply to one request, which prepared prepareCount statements.
func (c *Conn) readReply(handle RowHandler, prepareCount int) error {
	var serverErr, handlerErr error
	for statementIndex := 0; ; {
		// RoundTrip watches the context, which pgx would do again for each message.
		message, err := c.pg.ReceiveMessage(context.Background())
		if err != nil {
			c.abort()
			return err
		}
		switch m := message.(type) {
		case *pgproto3.ParseComplete:
			prepareCount--
		case *pgproto3.DataRow:
			if handlerErr == nil {
				handlerErr = callHandler(handle, statementIndex, m.Values)
			}
		case *pgproto3.CommandComplete:
			statementIndex++
		case *pgproto3.ErrorResponse:
			serverErr = pgconn.ErrorResponseToPgError(m)
		case *pgproto3.ReadyForQuery:
			if prepareCount > 0 {
				c.abort() // session.prepared lists a statement that the backend does not have.
			}
			return cmp.Or(serverErr, handlerErr, c.session.takeReplicationError())
		}
	}
}

// callHandler converts a panic to an error, so that the reply is still read to its end.
// The next request would otherwise take the remainder for its own reply.
func callHandler(handle RowHandler, statementIndex int, row Row) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%w: %v\n%s", ErrPanicked, p, debug.Stack())
		}
	}()
	return handle(statementIndex, row)
}

// session is the state that stays with a connection while it is in the pool.
type session struct {
	// prepared has the functions whose calls are prepared statements. It is nil behind a
	// pooler, where the next transaction may run in another backend.
	prepared       map[string]bool
	replicationErr error
}

const sessionKey = "pgpipeline"

func getSession(conn *pgconn.PgConn) *session {
	s, _ := conn.CustomData()[sessionKey].(*session)
	return s
}

func (s *session) isDirect() bool { return s.prepared != nil }

func (s *session) takeReplicationError() (err error) {
	err, s.replicationErr = s.replicationErr, nil
	return err
}

// StartSession must be called on each new connection. backendPID is the result of
// pg_backend_pid(), which differs from the id that a pooler reports at startup.
func StartSession(ctx context.Context, conn *pgx.Conn, backendPID uint32) error {
	s := new(session)
	conn.PgConn().CustomData()[sessionKey] = s
	if backendPID != conn.PgConn().PID() {
		return nil
	}
	s.prepared = map[string]bool{}
	// A stricter level is also correct, but turns each wait for a shared row into a retry.
	_, err := conn.Exec(ctx, "SET default_transaction_isolation = 'read committed'")
	return err
}

// HandleNotice must be each connection's OnNotice. A warning is the only sign that a commit
// returned before a standby had it. The text of the warning is translated, so the name of
// its routine identifies it.
func HandleNotice(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if s := getSession(conn); s != nil && notice.Routine == "SyncRepWaitForLSN" {
		s.replicationErr = ErrNotReplicated
	}
}

// TakeReplicationError returns [ErrNotReplicated] if that applies to a commit on conn since
// the previous call. [Conn.RoundTrip] makes this check itself.
func TakeReplicationError(conn *pgxpool.Conn) error {
	return getSession(conn.Conn().PgConn()).takeReplicationError()
}
