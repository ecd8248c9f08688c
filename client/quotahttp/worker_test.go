package quotahttp_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotahttp"
	"github.com/ration/ration/internal/testing/rationtest"
)

// workerVariable makes the test binary a queue worker. Its value is Ration's address.
const workerVariable = "BE_WORKER"

// runWorker reads lines of an action and a reservation's text, and prints the result of each.
func runWorker(addr string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	quota, err := client.New(addr, client.WithKey(rationtest.CallerKey), client.WithTimeout(time.Minute))
	for lines := bufio.NewScanner(os.Stdin); err == nil && lines.Scan(); {
		action, text, _ := strings.Cut(lines.Text(), " ")
		var r *client.Reservation
		if r, err = quota.ResumeText(text); err != nil {
			break
		}
		r.KeepAlive()
		switch action {
		case "call-model":
			ctx := quotahttp.WithRequest(ctx, client.Request{User: "alice", Parent: r})
			_, err := sendModelRequest(ctx, quotahttp.Transport(quota, newFakeProvider(200, chatResponse)), chatRequest) //nolint:bodyclose // It is in memory.
			fmt.Println(err)
		case "settle":
			fmt.Println(r.Settle(ctx, client.Usage{Tokens: 950}))
		case "wait":
			row, _ := r.WaitForEnd(ctx)
			fmt.Println(row.GetState())
		}
	}
	return err
}

type worker struct {
	t       *testing.T
	process *exec.Cmd
	stdin   io.Writer
	stdout  *bufio.Scanner
}

func startWorker(t *testing.T, addr string) *worker {
	t.Helper()
	process := exec.Command(os.Args[0])
	process.Env, process.Stderr = append(os.Environ(), workerVariable+"="+addr), t.Output()
	stdin, _ := process.StdinPipe() // A failure would also make Start fail.
	stdout, _ := process.StdoutPipe()
	if err := process.Start(); err != nil {
		t.Fatal(err)
	}
	w := &worker{t, process, stdin, bufio.NewScanner(stdout)}
	t.Cleanup(w.killProcess)
	return w
}

func (w *worker) killProcess() { _, _ = w.process.Process.Kill(), w.process.Wait() }

func (w *worker) sendJob(action string, r *client.Reservation) {
	w.t.Helper()
	text, err := r.EncodeText()
	if err != nil {
		w.t.Fatal(err)
	}
	fmt.Fprintln(w.stdin, action, text)
}

func (w *worker) assertResult(expected string) {
	w.t.Helper()
	if w.stdout.Scan(); w.stdout.Text() != expected {
		w.t.Fatalf("the worker printed %q, expected %q", w.stdout.Text(), expected)
	}
}

func TestAJobIsChargedOnceThoughItsWorkersAreKilled(t *testing.T) {
	service, producer := startService(t, dailyRequestsPolicy+"  tokens: {per: user, unit: tokens, window: day, max: 9000}",
		client.WithFailOpen(client.FailOpen{For: time.Hour, Alarm: func(error) {}}))
	reserveJob := func(isUnchecked bool) *client.Reservation {
		r, err := producer.Reserve(t.Context(), client.Request{User: "alice", Estimate: client.Usage{Tokens: 1200}, FailOpen: true})
		if err != nil || r.Unchecked != isUnchecked {
			t.Fatalf("got %+v and %v", r, err)
		}
		return r
	}
	service.UseRealClock() // An unchecked reservation has the producer's time.
	checked, cancelled := reserveJob(false), reserveJob(false)
	service.StopReplica(0)
	unchecked := reserveJob(true)
	service.RestartReplica(0)

	// The first worker is killed before it settles, and the second before it acknowledges the job.
	var w *worker
	for _, action := range []string{"call-model", "settle", "settle"} {
		if w != nil {
			w.killProcess()
		}
		w = startWorker(t, service.Replicas[0].GetGRPCAddr())
		for _, r := range []*client.Reservation{checked, unchecked} {
			w.sendJob(action, r)
			w.assertResult("<nil>")
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	if row, err := unchecked.WaitForEnd(ctx); row.GetCharge().GetTokens() != 950 {
		t.Errorf("the producer got %v and %v, expected a charge of 950 tokens", row, err)
	}

	w.sendJob("wait", cancelled)
	if err := cancelled.Refund(t.Context()); err != nil {
		t.Fatal(err)
	}
	w.assertResult("refunded")
	service.AssertRows("SELECT sum(requests), sum(tokens), count(*) FILTER (WHERE state = 'open') FROM ration.ledger", "2|1958|0")
}
