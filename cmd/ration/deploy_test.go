package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/ration/ration/internal/localpg"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/pgtest"
	"github.com/ration/ration/internal/testing/testcluster"
)

// deployment is a dedicated Postgres server, because the roles in docs/deploy.md have fixed names.
type deployment struct {
	t  *testing.T
	pg *localpg.Postgres
}

func (d deployment) buildURL(role, database string) string {
	u, err := url.Parse(d.pg.URL())
	requireNoError(d.t, err)
	if role != "postgres" {
		u.User = url.UserPassword(role, "secret")
	}
	u.Path = database
	return u.String()
}

// execScript runs each statement of script separately, as psql does, until the first error.
func (d deployment) execScript(role, database, script string) error {
	conn, err := pgx.Connect(d.t.Context(), d.buildURL(role, database))
	requireNoError(d.t, err)
	defer conn.Close(d.t.Context())
	for statement := range strings.SplitSeq(script, ";") {
		if _, err := conn.Exec(d.t.Context(), statement); err != nil {
			return err
		}
	}
	return nil
}

func (d deployment) startServe(database string) (*process, shell) {
	serve := startProcess(d.t, newRationCommand(append([]string{"serve", "--json", "--database-url", d.buildURL("ration_server", database)}, keyFlags...)...))
	return serve, serve.waitForShell("--key=" + adminSecret)
}

// newDeployment runs the setup in docs/deploy.md as an administrator who is not a superuser.
func newDeployment(t *testing.T) deployment {
	t.Helper()
	pg, err := localpg.Start(t.Context(), localpg.Options{Dir: t.TempDir(), Settings: map[string]string{"fsync": "off"}})
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, pg.Stop()) })
	d, sql := deployment{t, pg}, readCodeBlocks(t, "deploy.md", "sql")
	requireNoError(t, d.execScript("postgres", "postgres", "CREATE ROLE admin LOGIN CREATEROLE CREATEDB PASSWORD 'secret'"))
	requireNoError(t, d.execScript("admin", "postgres", sql[0]))
	for _, role := range []string{"ration_owner", "ration_server", "ration_reports"} {
		requireNoError(t, d.execScript("admin", "postgres", "ALTER ROLE "+role+" PASSWORD 'secret'"))
	}
	shell{t: t}.assertCommand(0, "up to date", "migrate", "--database-url", d.buildURL("ration_owner", "ration")+"?pool_max_conns=2")
	requireNoError(t, d.execScript("ration_owner", "ration", sql[1]))
	return d
}

func TestTheDeploymentPage(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve, sh := d.startServe("ration")
	sh.assertCommand(0, "Applied version 1", "policy", "apply", writeFile(t, "policy.yaml", string(starterPolicy)))
	open := sh.requireReservation("--user=zoe", "--label=model=large", "--tokens=1")
	runScript(t, strings.Join(readCodeBlocks(t, "commands.md", "sh"), ""), "RATION_KEY="+adminSecret, "RATION_ADDR="+sh.flags[len(sh.flags)-1])
	serve.stopWithSignal(syscall.SIGTERM)

	t.Run("the roles have exactly the documented privileges", func(t *testing.T) { assertPrivileges(deployment{t, d.pg}) })
	t.Run("the reports role can run the manual's queries", func(t *testing.T) {
		for _, query := range append(readCodeBlocks(t, "rows.md", "sql"), readCodeBlocks(t, "monitoring.md", "sql")...) {
			if err := (deployment{t, d.pg}).execScript("ration_reports", "ration", query); err != nil {
				t.Errorf("%s%v", query, err)
			}
		}
	})
	t.Run("a restored backup can be served", func(t *testing.T) {
		d := deployment{t, d.pg}
		bin := filepath.Dir(pgtest.RequireProgram(t, d.pg.Command(t.Context(), "pg_dump").Path))
		requireNoError(t, d.execScript("admin", "postgres", "CREATE DATABASE restored OWNER ration_owner"))
		runScript(t, "PATH='"+bin+"'\n"+readCodeBlocks(t, "deploy.md", "sh")[0],
			"SOURCE="+d.buildURL("ration_owner", "ration"), "TARGET="+d.buildURL("ration_owner", "restored"))
		_, sh := d.startServe("restored")
		sh.assertCommand(0, "daily-questions day requests 1 0", "settle", open)
		sh.assertCommand(0, "all agree", "audit")
	})
	t.Run("the server's role can settle late, and prune", func(t *testing.T) {
		d := deployment{t, d.pg}
		_, sh := d.startServe("ration")
		requireNoError(t, d.execScript("ration_owner", "ration", "UPDATE ration.settings SET clock_stopped_at = '2100-01-01Z'"))
		sh.assertCommand(0, "", "settle", open, "--tokens=0")
		sh.assertCommand(0, "Deleted", "prune", "--before=2099-01-01")
		sh.assertCommand(0, "all agree", "audit")
	})
}

var functionCall = regexp.MustCompile(`\b(acquire_rollup_lease|take_expired|lock_counters|delete_unused_counters)\b`)

func assertPrivileges(d deployment) {
	requireNoError(d.t, d.execScript("ration_owner", "ration", "CREATE TABLE ration.of_a_later_migration (n integer)"))
	for _, c := range []struct {
		role, sql string
		allowed   bool
	}{
		{"ration_server", "SELECT ration.acquire_rollup_lease(1); SELECT ration.take_expired(1)", true},
		{"ration_server", "SELECT ration.lock_counters('{1}', '{epoch}', '{ann}', 0); SELECT ration.delete_unused_counters('{1}', '{epoch}', '{ann}')", true},
		{"ration_server", "INSERT INTO ration.of_a_later_migration VALUES (1)", true},
		{"ration_server", "UPDATE ration.history SET tokens = 0", false},
		{"ration_server", "TRUNCATE ration.counters", false},
		{"ration_server", "DROP TABLE ration.history", false},
		{"ration_server", "CREATE TABLE ration.more ()", false},
		{"ration_reports", "TABLE ration.usage; TABLE ration.ledger; TABLE ration.events; TABLE ration.daily_usage; TABLE ration.denials", true},
		{"ration_reports", "TABLE ration.hourly_usage; TABLE ration.daily_label_usage; TABLE ration.monthly_label_usage", true},
		{"ration_reports", "TABLE ration.counters", false},
		{"ration_reports", "TABLE ration.of_a_later_migration", false},
		{"ration_reports", "SELECT ration.lock_counters('{1}', '{epoch}', '{ann}', 0)", false},
	} {
		err := d.execScript(c.role, "ration", functionCall.ReplaceAllStringFunc(c.sql, store.FunctionName))
		pgErr, _ := errors.AsType[*pgconn.PgError](err)
		if denied := pgErr != nil && pgErr.Code == "42501"; c.allowed && err != nil || !c.allowed && !denied {
			d.t.Errorf("%s: %s: %v", c.role, c.sql, err)
		}
	}
}

func TestTheDeploymentPagesNginxConfiguration(t *testing.T) {
	t.Parallel()
	nginx := pgtest.RequireProgram(t, "nginx")
	// The short age makes the stream outlive a GOAWAY, too.
	serve := startServeProcess(t, append([]string{"--max-connection-age=10ms"}, keyFlags...)...).waitUntilServing()
	addr, err := testcluster.FindFreeAddr(t.Context())
	requireNoError(t, err)
	site := strings.NewReplacer("listen 443 ssl", "listen "+addr, "ssl_certificate", "#", "10.0.0.1:7420", serve.GRPCAddr, "10.0.0.2:7420", serve.GRPCAddr).
		Replace(readCodeBlocks(t, "deploy.md", "nginx")[0])
	directory := t.TempDir()
	for _, module := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
		site += fmt.Sprintf("%s_temp_path %s;\n", module, directory)
	}
	config := writeFile(t, "nginx.conf", "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;\n"+site+"}")
	proxy, err := testcluster.StartProcess(t.Context(), exec.Command(nginx, "-p", directory, "-e", "stderr", "-c", config), "tcp", addr)
	requireNoError(t, err)
	defer proxy.Kill()

	getStatus := openStatusStream(t, dialPlaintext(t, addr), newCallerSecret)
	for i := range 30 { // 3 MiB in all; each call gets a result that says the user is too long.
		if err := getStatus(strings.Repeat("u", 100<<10)); err != nil {
			t.Fatalf("message %d: %v", i, err)
		}
	}
	requireNoError(t, getStatus("alice"))
}

// The database has no schema, so that serve stops after it has accepted its flags,
// and before it listens on every interface.
func TestTheDeploymentPagesDockerCommandHasEveryRequiredSetting(t *testing.T) {
	t.Parallel()
	dockerfile := readPage(t, "../deploy/Dockerfile")
	var args []string
	requireNoError(t, json.Unmarshal([]byte(regexp.MustCompile(`(?m)^CMD (.*)`).FindStringSubmatch(dockerfile)[1]), &args))
	cert, key := writeSelfSignedCertificate(t)
	values := map[string]string{
		"RATION_DATABASE_URL": pgtest.NewDatabase(t), "RATION_CALLER_KEYS": "app:" + newCallerSecret, "RATION_ADMIN_KEYS": "ops:" + adminSecret,
		"RATION_TLS_CERT": cert, "RATION_TLS_KEY": key,
	}
	cmd := newRationCommand(args...)
	cmd.Env = append(append(cmd.Environ(), asCommandVariable+"=1"), regexp.MustCompile(`RATION_\w+=\S+`).FindAllString(dockerfile, -1)...)
	for _, match := range regexp.MustCompile(`-e (RATION_\w+)`).FindAllStringSubmatch(strings.Join(readCodeBlocks(t, "deploy.md", "sh"), ""), -1) {
		cmd.Env = append(cmd.Env, match[1]+"="+values[match[1]])
	}
	if output, _ := cmd.CombinedOutput(); !strings.Contains(string(output), "run `ration migrate`") {
		t.Errorf("serve stopped before it checked the schema: %s", output)
	}
}
