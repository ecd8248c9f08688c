// Package localpg runs a real Postgres without any set-up, as root or as an ordinary user. The
// server listens on loopback, requires a password, and keeps Postgres's durable defaults.
//
// It uses the programs in $RATION_POSTGRES_BIN, or else installed ones, or else
// downloads them.
package localpg

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os/exec"
	"strconv"
	"strings"
)

const (
	host = "127.0.0.1"
	// superuser is also the name of the database that every cluster has.
	superuser = "postgres"
	// portAttempts allows for another process taking a free port before Postgres binds it.
	portAttempts = 3
)

// ErrInUse means that a live process runs a Postgres in the same directory.
var ErrInUse = errors.New("in use by another process")

// Options says where and how to run Postgres.
type Options struct {
	// Dir holds the cluster, its password and its log. It is created if it is missing.
	Dir string
	// Port is the TCP port on loopback; 0 picks a free one.
	Port int
	// Settings override postgresql.conf for this run.
	Settings map[string]string
}

// Postgres is a running server.
type Postgres struct {
	dir      *directory
	programs *programs
	password string
	port     int
	process  *process
}

// Start starts the cluster in opts.Dir, creating it if necessary, and returns once it accepts
// connections. ctx bounds only the start.
func Start(ctx context.Context, opts Options) (*Postgres, error) {
	dir, err := lockDirectory(opts.Dir)
	if err != nil {
		return nil, err
	}
	p := &Postgres{dir: dir}
	if err := p.start(ctx, opts); err != nil {
		return nil, errors.Join(fmt.Errorf("start Postgres in %s: %w", dir.path, err), dir.unlock())
	}
	return p, nil
}

func (p *Postgres) start(ctx context.Context, opts Options) (err error) {
	if p.programs, err = findPrograms(ctx, p.dir); err != nil {
		return err
	}
	if !p.dir.hasCluster() {
		if err := p.runInitdb(ctx, opts.Settings["fsync"] != "off"); err != nil {
			return err
		}
	}
	if p.password, err = p.dir.readPassword(); err != nil {
		return err
	}
	for range portAttempts {
		if p.port, err = findFreePort(ctx, opts.Port); err != nil {
			return err
		}
		if err = p.startPostmaster(ctx, opts.Settings); !errors.Is(err, errPortTaken) {
			break
		}
	}
	return err
}

// findFreePort checks that port is free, or picks a free port if it is 0.
func findFreePort(ctx context.Context, port int) (int, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(port)))
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// URL returns the superuser's connection URL, password included.
func (p *Postgres) URL() string {
	return p.buildURL(url.UserPassword(superuser, p.password), "")
}

// PublicURL returns a URL that names the password's file in place of the
// password, so it is safe on a command line, which other users can see.
func (p *Postgres) PublicURL() string {
	// libpq does not read "+" as a space.
	file := strings.NewReplacer("+", "%20", "%2F", "/").Replace(url.QueryEscape(p.dir.joinPath(passwordFile)))
	return p.buildURL(url.User(superuser), "passfile="+file)
}

func (p *Postgres) buildURL(user *url.Userinfo, query string) string {
	address := net.JoinHostPort(host, strconv.Itoa(p.port))
	return (&url.URL{Scheme: "postgres", User: user, Host: address, Path: superuser, RawQuery: query}).String()
}

// Port returns the port that Postgres listens on.
func (p *Postgres) Port() int { return p.port }

// PID returns the process id of the postmaster.
func (p *Postgres) PID() int { return p.process.cmd.Process.Pid }

// Done is closed when the postmaster has exited, whatever the reason.
func (p *Postgres) Done() <-chan struct{} { return p.process.done }

// Command prepares another Postgres program, such as psql, to run under the
// server's account and connect to it as the superuser.
func (p *Postgres) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := p.programs.newCommand(ctx, program, args...)
	cmd.Env = append(cmd.Env, "PGHOST="+host, "PGPORT="+strconv.Itoa(p.port), "PGUSER="+superuser, "PGPASSWORD="+p.password)
	return cmd
}

// Stop shuts Postgres down cleanly and frees the directory. It may be called
// again, and after Postgres was killed.
func (p *Postgres) Stop() error {
	return errors.Join(p.process.stop(), p.dir.unlock())
}
