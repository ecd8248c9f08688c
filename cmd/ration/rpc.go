package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"
	"uuid"

	"golang.org/x/term"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/failover"
	"github.com/ration/ration/internal/loopback"
)

// maxResponseBytes exceeds the size of any response that holds a policy of policy.MaxBytes.
const maxResponseBytes = 16 << 20

// passthroughPrefix leaves a target's resolution to the dialer, which is faster than gRPC's resolver.
const passthroughPrefix = "passthrough:///"

// These errors mean that a call may or may not have taken effect.
var (
	errNoResponse  = errors.New("no answer")
	errUnavailable = errors.New("the server could not finish")
)

// serverFlags are the flags of a command that calls a server. The type also implements
// grpc.ClientConnInterface: each RPC opens a connection, and closes it when it ends.
type serverFlags struct {
	Addr      string        `group:"server" default:"${addr}" help:"The server's gRPC address, or several separated by commas: the first that is ready is used."`
	Key       string        `group:"server" placeholder:"SECRET" help:"The secret of one of serve's keys; dev needs none. Prefer the variable, which other users cannot see."`
	TLS       bool          `group:"server" help:"Use TLS on loopback too. Beyond loopback it is the default."`
	TLSCA     string        `group:"server" name:"tls-ca" placeholder:"FILE" help:"Use TLS, and trust the certificates in this PEM file."`
	Plaintext bool          `group:"server" help:"Use no TLS, even beyond loopback."`
	Timeout   time.Duration `group:"server" default:"30s" help:"How long to wait for an answer. Commands that scan the history have no limit."`
}

func (f *serverFlags) newQuotaClient() rationv1.QuotaServiceClient {
	return rationv1.NewQuotaServiceClient(f)
}

func (f *serverFlags) newAdminClient() rationv1.AdminServiceClient {
	return rationv1.NewAdminServiceClient(f)
}

// Invoke implements grpc.ClientConnInterface.
func (f *serverFlags) Invoke(ctx context.Context, method string, request, response any, options ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(ctx, f.Timeout)
	defer cancel()
	conn, err := f.dialServer(ctx)
	if err != nil {
		return err
	}
	return f.translateError(conn.Invoke(f.attachKey(ctx), method, request, response, options...))
}

// NewStream implements grpc.ClientConnInterface. A stream has no timeout. Read it with receiveStream.
func (f *serverFlags) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	conn, err := f.dialServer(ctx)
	if err != nil {
		return nil, err
	}
	stream, err := conn.NewStream(f.attachKey(ctx), desc, method, options...)
	return stream, f.translateError(err)
}

// dialServer returns a connection that is closed when ctx ends.
func (f *serverFlags) dialServer(ctx context.Context) (*grpc.ClientConn, error) {
	conn, err := f.connect(ctx)
	if err != nil {
		return nil, f.translateError(err)
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	return conn, nil
}

func (f *serverFlags) connect(ctx context.Context) (*grpc.ClientConn, error) {
	addresses, err := failover.ParseList(f.Addr)
	if err != nil {
		return nil, fmt.Errorf("--addr: %w", err)
	}
	if len(addresses) > 1 {
		ctx, cancel := context.WithTimeout(ctx, f.Timeout)
		defer cancel()
		conn, _, err := failover.List{Addresses: addresses, NewConn: f.newConn}.Connect(ctx)
		return conn, err
	}
	if err := checkAddr("--addr", f.Addr); err != nil {
		return nil, err
	}
	return f.newConn(passthroughPrefix + f.Addr)
}

func (f *serverFlags) newConn(target string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	transportCredentials, err := f.loadCredentials(strings.TrimPrefix(target, passthroughPrefix))
	if err != nil {
		return nil, err
	}
	return grpc.NewClient(target, append([]grpc.DialOption{
		grpc.WithTransportCredentials(transportCredentials), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)),
	}, options...)...)
}

func checkAddr(flag, addr string) error {
	if _, _, err := net.SplitHostPort(addr); err != nil || strings.Contains(addr, "/") {
		return fmt.Errorf("%s is %q: give a host and a port, such as 127.0.0.1:7420", flag, addr)
	}
	return nil
}

func (f *serverFlags) loadCredentials(address string) (credentials.TransportCredentials, error) {
	switch {
	case f.Plaintext && (f.TLS || f.TLSCA != ""):
		return nil, errors.New("--plaintext does not go with --tls or --tls-ca")
	case f.TLSCA != "":
		transportCredentials, err := credentials.NewClientTLSFromFile(f.TLSCA, "")
		if err != nil {
			return nil, fmt.Errorf("--tls-ca: %w", err)
		}
		return transportCredentials, nil
	case f.TLS || !f.Plaintext && !loopback.IsLocalAddress(address):
		return credentials.NewTLS(&tls.Config{}), nil
	}
	return insecure.NewCredentials(), nil
}

func (f *serverFlags) attachKey(ctx context.Context) context.Context {
	// A secret read from a file often ends in a newline.
	if key := strings.TrimSpace(f.Key); key != "" {
		return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	return ctx
}

// translateError converts a gRPC status to an error with advice for the command's user.
func (f *serverFlags) translateError(err error) error {
	s, ok := status.FromError(err)
	if err == nil || !ok {
		return err
	}
	switch s.Code() {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled:
		if len(s.Details()) > 0 { // Ration's own errors have a reason, and gRPC's have none
			return fmt.Errorf("%w: %s", errUnavailable, s.Message())
		}
		return fmt.Errorf("%w from %s: %s\nIs `ration dev` or `ration serve` running there, and does it use TLS?", errNoResponse, f.Addr, s.Message())
	case codes.Unauthenticated, codes.PermissionDenied:
		return fmt.Errorf("%s\nGive the key's secret, without its name, in RATION_KEY or --key", s.Message())
	default:
		return errors.New(s.Message())
	}
}

// requestIDFlag is --id. A command that has it always sends a request id, so that the user
// can retry it safely if no response arrives.
type requestIDFlag struct {
	ID string `placeholder:"ID" help:"An id that makes this command safe to repeat. The default is a new one."`
}

// getID returns --id, which it generates on the first call if the flag is absent.
func (f *requestIDFlag) getID() string {
	if f.ID == "" {
		f.ID = uuid.NewV7().String()
	}
	return f.ID
}

// addRetryAdvice adds the request id to err if the outcome of the call is unknown.
func (f *requestIDFlag) addRetryAdvice(err error) error {
	if errors.Is(err, errNoResponse) || errors.Is(err, errUnavailable) {
		return fmt.Errorf("%w\nTo repeat the call safely, use --id %s", err, f.ID)
	}
	return err
}

// progressMessage is a response of a streaming RPC that reports its progress.
type progressMessage[Message any] interface {
	*Message
	GetProgress() *rationv1.Progress
}

// receiveStream reads stream to its end. It displays progress messages on standard error,
// and passes every other message to handleMessage.
func receiveStream[Message any, Pointer progressMessage[Message]](server *serverFlags, out *console, stream grpc.ServerStreamingClient[Message], handleMessage func(Pointer)) error {
	line := newProgressLine(out.stderr)
	defer line.eraseProgress()
	// The next message is decoded while one is handled.
	var err error
	messages, done := make(chan Pointer, 1), make(chan struct{})
	defer close(done)
	go func() {
		defer close(messages)
		for {
			var message Pointer
			if message, err = stream.Recv(); err != nil {
				return
			}
			select {
			case messages <- message:
			case <-done:
				return
			}
		}
	}()
	for message := range messages {
		if p := message.GetProgress(); p != nil {
			line.drawProgress(p)
			continue
		}
		line.eraseProgress()
		if handleMessage(message); out.err != nil {
			return nil // runCLI reports out.err
		}
	}
	switch {
	case errors.Is(err, io.EOF):
		return nil
	case status.Code(err) == codes.Canceled:
		return errors.New("interrupted before the end")
	}
	return server.translateError(err)
}

// progressLine is a terminal line that each progress message overwrites.
type progressLine struct {
	terminal io.Writer // nil if the output is not a terminal
	isDrawn  bool
}

func newProgressLine(w io.Writer) *progressLine {
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		return &progressLine{terminal: w}
	}
	return new(progressLine)
}

const eraseLine = "\r\x1b[K"

func (l *progressLine) drawProgress(p *rationv1.Progress) {
	if l.terminal == nil {
		return
	}
	text := escapeText(p.GetStage())
	switch done, total := p.GetDone(), p.GetTotal(); {
	case done > 0 && done <= total:
		text += fmt.Sprintf(": %d of %d (%d%%)", done, total, 100*done/total)
	case done > 0: // total is an estimate, and was too low
		text += fmt.Sprintf(": %d", done)
	}
	fmt.Fprint(l.terminal, eraseLine, text)
	l.isDrawn = true
}

func (l *progressLine) eraseProgress() {
	if l.isDrawn {
		fmt.Fprint(l.terminal, eraseLine)
		l.isDrawn = false
	}
}
