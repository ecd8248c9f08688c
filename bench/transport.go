package main

import (
	"context"
	"errors"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/internal/testing/testcluster"
)

// reserver is a system that the standard workload can run on. callerIndex selects the connection.
type reserver interface {
	reserve(ctx context.Context, callerIndex int, user string, labels map[string]string) (reservation, error)
	settle(ctx context.Context, callerIndex int, r reservation, tokens int64) error
}

// transport is one way to call Ration: the Go client, unary gRPC or HTTP.
type transport interface {
	reserver
	refund(ctx context.Context, callerIndex int, r reservation) error
	extend(ctx context.Context, callerIndex int, r reservation, tokens int64) error
	record(ctx context.Context, callerIndex int, user string, labels map[string]string, tokens int64) error
	getStatus(ctx context.Context, callerIndex int, user string, labels map[string]string) error
}

// peerTransport adapts a system that can only reserve and settle.
type peerTransport struct{ reserver }

func (peerTransport) refund(context.Context, int, reservation) error { return errors.ErrUnsupported }

func (peerTransport) extend(context.Context, int, reservation, int64) error {
	return errors.ErrUnsupported
}

func (peerTransport) record(context.Context, int, string, map[string]string, int64) error {
	return errors.ErrUnsupported
}

func (peerTransport) getStatus(context.Context, int, string, map[string]string) error {
	return errors.ErrUnsupported
}

// reservation has the fields that any transport needs to close it.
type reservation struct {
	id, user string
	handle   *client.Reservation
}

var errDenied = errors.New("denied")

// clientTransport calls Ration through package client.
type clientTransport struct {
	clients [connections]*client.Client
	ttl     time.Duration
}

func openClientTransport(t *trial, replicas []*testcluster.Replica) (transport, error) {
	tr := &clientTransport{ttl: t.ttl}
	for i := range tr.clients {
		c, err := client.New(replicas[i%len(replicas)].Addr, client.WithKey(testcluster.CallerKey))
		if err != nil {
			return nil, err
		}
		tr.clients[i] = c
		t.onClose(func() error { return c.Close(context.Background()) })
	}
	return tr, nil
}

func (tr *clientTransport) reserve(ctx context.Context, callerIndex int, user string, labels map[string]string) (reservation, error) {
	r, err := tr.clients[callerIndex%connections].Reserve(ctx, client.Request{
		User: user, Labels: labels, Estimate: client.Usage{Tokens: estimateTokens}, TTL: tr.ttl,
	})
	if _, denied := errors.AsType[*client.DeniedError](err); denied {
		err = errDenied
	}
	return reservation{handle: r}, err
}

func (*clientTransport) settle(ctx context.Context, _ int, r reservation, tokens int64) error {
	return r.handle.Settle(ctx, client.Usage{Tokens: tokens})
}

func (*clientTransport) refund(ctx context.Context, _ int, r reservation) error {
	return r.handle.Refund(ctx)
}

func (*clientTransport) extend(ctx context.Context, _ int, r reservation, tokens int64) error {
	return r.handle.Extend(ctx, client.Usage{Tokens: tokens}, 0)
}

func (tr *clientTransport) record(ctx context.Context, callerIndex int, user string, labels map[string]string, tokens int64) error {
	_, err := tr.clients[callerIndex%connections].Record(ctx, client.Record{User: user, Labels: labels, Usage: client.Usage{Tokens: tokens}})
	return err
}

func (tr *clientTransport) getStatus(ctx context.Context, callerIndex int, user string, labels map[string]string) error {
	_, err := tr.clients[callerIndex%connections].Status(ctx, user, labels)
	return err
}
