package httpapi_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/apikey"
	"github.com/ration/ration/server/internal/grpcapi"
	"github.com/ration/ration/server/internal/httpapi"
)

// pipeListener is an in-memory listener, so that tests can use the fake clock of synctest.
type pipeListener struct {
	conns chan net.Conn
	close func()
}

func (p pipeListener) Addr() net.Addr { return new(net.TCPAddr) }

func (p pipeListener) Close() error {
	p.close()
	return nil
}

func (p pipeListener) Accept() (net.Conn, error) {
	if conn, open := <-p.conns; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

// serveStream serves AdminService with one RPC that is not in the .proto files.
func serveStream(t *testing.T, text string, handle func(grpc.ServerStream) error) net.Conn {
	return serveRequest(t, text, nil, &grpc.ServiceDesc{
		ServiceName: rationv1.AdminService_ServiceDesc.ServiceName,
		Streams: []grpc.StreamDesc{{StreamName: "ListNewThings", ServerStreams: true, Handler: func(_ any, stream grpc.ServerStream) error {
			if err := stream.RecvMsg(new(rationv1.Selector)); err != nil {
				return err
			}
			return handle(stream)
		}}},
	})
}

// serveRequest returns a connection to a service, on which text has been sent.
func serveRequest(t *testing.T, text string, service any, desc *grpc.ServiceDesc) net.Conn {
	s := httpapi.New(httpapi.Config{Keys: apikey.AllowAll(), Log: slog.New(slog.DiscardHandler)})
	s.RegisterService(desc, service)
	conns := make(chan net.Conn, 1)
	go func() { _ = s.Serve(pipeListener{conns, sync.OnceFunc(func() { close(conns) })}) }()
	clientConn, serverConn := net.Pipe()
	conns <- serverConn
	t.Cleanup(func() {
		clientConn.Close()
		s.Shutdown(context.Background())
	})
	fmt.Fprint(clientConn, text)
	return clientConn
}

const (
	requestStart    = "POST /v1/admin/list_new_things HTTP/1.1\r\nHost: localhost\r\n"
	completeRequest = requestStart + "Content-Length: 2\r\n\r\n{}"
)

func readResponse(t *testing.T, conn net.Conn) testResponse {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return testResponse{t, response.StatusCode, response.Header, string(body)}
}

func TestStreamSendsJSONLinesWithoutTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := readResponse(t, serveStream(t, completeRequest, func(stream grpc.ServerStream) error {
			for _, user := range []string{"ann", "two\nlines"} {
				time.Sleep(time.Hour)
				if err := stream.SendMsg(&rationv1.Selector{User: user}); err != nil {
					return err
				}
			}
			if err := stream.Context().Err(); err != nil {
				return err
			}
			return grpcapi.NewError(codes.Unavailable, "GONE", "the stream failed")
		})).assertStatus(200, "content-type: application/x-ndjson")

		r.body = "[" + strings.ReplaceAll(strings.TrimSpace(r.body), "\n", ",") + "]"
		r.assertStatus(200, "0.result.user=ann", "1.result.user=two\nlines", "2.error.code=14", "2.error.details.0.reason=GONE", "3=absent")
	})
}

func TestStreamErrorBeforeFirstLineSetsStatusCode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		readResponse(t, serveStream(t, completeRequest, func(grpc.ServerStream) error {
			time.Sleep(5 * time.Minute)
			return grpcapi.NewError(codes.NotFound, "NO_THINGS", "there are none")
		})).assertError(404, "NO_THINGS", "none")
		readResponse(t, serveStream(t, completeRequest, func(grpc.ServerStream) error { panic("a bug") })).assertError(500, "INTERNAL", "log")
	})
}

type slowQuota struct {
	rationv1.UnimplementedQuotaServiceServer
}

func (slowQuota) Reserve(ctx context.Context, _ *rationv1.ReserveRequest) (*rationv1.ReserveResponse, error) {
	time.Sleep(5*time.Minute + time.Second)
	return &rationv1.ReserveResponse{Granted: true}, ctx.Err()
}

func TestMaxWaitDoesNotTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		request := strings.Replace(completeRequest, "admin/list_new_things", "reserve", 1)
		readResponse(t, serveRequest(t, request, slowQuota{}, &rationv1.QuotaService_ServiceDesc)).assertStatus(200, "granted=true")
	})
}

func TestSlowClientsAreDisconnected(t *testing.T) {
	assertDisconnectedAfter := func(timeout time.Duration, wait func(*testing.T)) {
		synctest.Test(t, func(t *testing.T) {
			started := time.Now()
			if wait(t); time.Since(started) != timeout {
				t.Errorf("disconnected after %s, expected %s", time.Since(started), timeout)
			}
		})
	}
	assertDisconnectedAfter(10*time.Second, func(t *testing.T) { _, _ = io.ReadAll(serveStream(t, requestStart, nil)) })
	assertDisconnectedAfter(30*time.Second, func(t *testing.T) {
		readResponse(t, serveStream(t, strings.TrimSuffix(completeRequest, "}"), nil)).assertError(400, "BODY_INCOMPLETE", "30s")
	})
	assertDisconnectedAfter(30*time.Second, func(t *testing.T) {
		sent := make(chan error, 1)
		serveStream(t, completeRequest, func(stream grpc.ServerStream) error {
			sent <- stream.SendMsg(new(rationv1.Selector))
			return nil
		})
		if <-sent == nil {
			t.Error("SendMsg succeeded although the client never read")
		}
	})
}
