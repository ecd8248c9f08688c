package testcluster

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// PgBouncer is a pooler in transaction mode.
type PgBouncer struct {
	*Process
	URL string // of the database, through the pooler
}

// StartPgBouncer runs program in front of databaseURL, with its configuration in dir.
func StartPgBouncer(ctx context.Context, program, dir, databaseURL string) (*PgBouncer, error) {
	return retryOnTakenPort(func() (*PgBouncer, error) { return startPgBouncerOnce(ctx, program, dir, databaseURL) })
}

func startPgBouncerOnce(ctx context.Context, program, dir, databaseURL string) (*PgBouncer, error) {
	u, err := url.Parse(databaseURL)
	if err != nil {
		return nil, err
	}
	addr, err := FindFreeAddr(ctx)
	if err != nil {
		return nil, err
	}
	password, _ := u.User.Password()
	config := fmt.Sprintf(`[databases]
* = host=%s port=%s user=%s password=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
admin_users = pgbouncer
pool_mode = transaction
server_round_robin = 1
; PAUSE counts a login in progress as failed, and by default clients are then refused for 15 s.
server_login_retry = 0.1
`, u.Hostname(), u.Port(), u.User.Username(), password, strings.TrimPrefix(addr, "127.0.0.1:"))
	if os.Geteuid() == 0 {
		config += "user = nobody\n"
	}
	file := filepath.Join(dir, "pgbouncer.ini")
	if err := os.WriteFile(file, []byte(config), 0o600); err != nil {
		return nil, err
	}
	process, err := StartProcess(ctx, exec.CommandContext(context.WithoutCancel(ctx), program, file), "tcp", addr)
	u.Host, u.RawQuery = addr, "sslmode=disable"
	return &PgBouncer{process, u.String()}, err
}

// RunCommand runs a command of the admin console, such as PAUSE.
func (p *PgBouncer) RunCommand(ctx context.Context, command string) error {
	conn, err := pgconn.Connect(ctx, "postgres://pgbouncer@"+p.Addr+"/pgbouncer?sslmode=disable")
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	return conn.Exec(ctx, command).Close()
}
