// Command chat is a small chat app with three questions a day. It starts its own
// Ration, Postgres and fake model, and deletes their data when it stops.
//
//	go run -C examples ./chat
//
// app.go and page/ are the parts to copy.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/ration/ration/client"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:8080", "where to serve the page")
	var startTime time.Time
	flag.TextVar(&startTime, "clock", time.Time{}, "start Ration's time at this `instant`, such as 2030-01-31T23:58:00Z, to watch the reset")
	flag.Parse()
	if err := run(*addr, startTime); err != nil {
		log.Fatal(err)
	}
}

func run(addr string, startTime time.Time) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return fmt.Errorf("%w; choose another -addr", err)
	}
	model := httptest.NewServer(http.HandlerFunc(serveFakeModel))
	defer model.Close()

	return withRation(ctx, startTime, func(quota *client.Client) error {
		for range 3 { // Bob has used his quota on another device.
			if _, err := quota.Record(ctx, client.Record{User: "bob"}); err != nil {
				return err
			}
		}
		server := &http.Server{Handler: newApp(quota, model.URL), ReadHeaderTimeout: 10 * time.Second}
		context.AfterFunc(ctx, func() { server.Close() })
		fmt.Printf("Open http://%s\n", listener.Addr())
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
}
