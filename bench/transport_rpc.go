package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"
	"uuid"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/testcluster"
)

// rpcTransport calls the generated stubs, with one gRPC or HTTP request per call.
type rpcTransport [connections]rationv1.QuotaServiceClient

// dial applies the same connection options to Ration's unary calls and to Envoy's.
func dial(t *trial, addr string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient(addr, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(4<<20))...)
	if err == nil {
		t.onClose(conn.Close)
	}
	return conn, err
}

type bearerCredentials map[string]string

func (b bearerCredentials) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return b, nil
}

func (bearerCredentials) RequireTransportSecurity() bool { return false }

func withKey(key string) grpc.DialOption {
	return grpc.WithPerRPCCredentials(bearerCredentials{"authorization": "Bearer " + key})
}

func openUnaryTransport(t *trial, replicas []*testcluster.Replica) (transport, error) {
	tr := new(rpcTransport)
	for i := range tr {
		conn, err := dial(t, replicas[i%len(replicas)].Addr, withKey(testcluster.CallerKey))
		if err != nil {
			return nil, err
		}
		tr[i] = rationv1.NewQuotaServiceClient(conn)
	}
	return tr, nil
}

func newRequestID() string { return uuid.NewV7().String() }

func (tr *rpcTransport) reserve(ctx context.Context, callerIndex int, user string, labels map[string]string) (reservation, error) {
	r, err := tr[callerIndex%connections].Reserve(ctx, &rationv1.ReserveRequest{
		User: user, Labels: labels, Estimate: &rationv1.Usage{Tokens: estimateTokens}, RequestId: newRequestID(),
	})
	if err == nil && !r.GetGranted() {
		err = errDenied
	}
	return reservation{id: r.GetReservationId()}, err
}

func (tr *rpcTransport) settle(ctx context.Context, callerIndex int, r reservation, tokens int64) error {
	_, err := tr[callerIndex%connections].Settle(ctx, &rationv1.SettleRequest{ReservationId: r.id, Usage: &rationv1.Usage{Tokens: tokens}})
	return err
}

func (tr *rpcTransport) refund(ctx context.Context, callerIndex int, r reservation) error {
	_, err := tr[callerIndex%connections].Refund(ctx, &rationv1.RefundRequest{ReservationId: r.id})
	return err
}

func (tr *rpcTransport) extend(ctx context.Context, callerIndex int, r reservation, tokens int64) error {
	_, err := tr[callerIndex%connections].Extend(ctx, &rationv1.ExtendRequest{ReservationId: r.id, Estimate: &rationv1.Usage{Tokens: tokens}})
	return err
}

func (tr *rpcTransport) record(ctx context.Context, callerIndex int, user string, labels map[string]string, tokens int64) error {
	_, err := tr[callerIndex%connections].Record(ctx, &rationv1.RecordRequest{
		User: user, Labels: labels, Usage: &rationv1.Usage{Tokens: tokens}, RequestId: newRequestID(),
	})
	return err
}

func (tr *rpcTransport) getStatus(ctx context.Context, callerIndex int, user string, labels map[string]string) error {
	_, err := tr[callerIndex%connections].GetStatus(ctx, &rationv1.GetStatusRequest{User: user, Labels: labels})
	return err
}

// httpConn sends the generated stubs' calls as JSON, on one connection per caller.
type httpConn struct {
	client *http.Client
	base   string
}

func openHTTPTransport(t *trial, replicas []*testcluster.Replica) (transport, error) {
	pool := &http.Transport{MaxIdleConnsPerHost: t.callers, DisableCompression: true}
	t.onClose(func() error {
		pool.CloseIdleConnections()
		return nil
	})
	tr := new(rpcTransport)
	for i := range tr {
		tr[i] = rationv1.NewQuotaServiceClient(&httpConn{&http.Client{Transport: pool}, "http://" + replicas[i%len(replicas)].HTTPAddr + "/v1/"})
	}
	return tr, nil
}

func (c *httpConn) Invoke(ctx context.Context, method string, in, out any, _ ...grpc.CallOption) error {
	body, err := protojson.Marshal(in.(proto.Message)) //nolint:forcetypeassert // The stubs pass nothing else.
	if err != nil {
		return err
	}
	url := c.base + strings.ToLower(strings.TrimPrefix(path.Base(method), "Get"))
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+testcluster.CallerKey)
	request.Header.Set("Content-Type", "application/json")
	response, err := c.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusTooManyRequests {
		return fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return protojson.Unmarshal(body, out.(proto.Message)) //nolint:forcetypeassert // As above.
}

func (*httpConn) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, errors.ErrUnsupported
}
