// Package failover connects to the first ready address of a list, for the client and the
// commands.
//
// Each address gets its own gRPC connection, whose round_robin balancer resolves it and
// watches the health service of each replica. That connection is therefore ready while one
// of its replicas is, and sends calls only to those. This package chooses among connections.
package failover

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	_ "google.golang.org/grpc/health" // It implements healthCheckConfig.
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

// preferenceDelay is how long an address that has neither become ready nor failed keeps its
// precedence over a later one that is ready.
const preferenceDelay = 400 * time.Millisecond

var dialOptions = []grpc.DialOption{
	grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}`),
	// The default backoff grows to two minutes, which would delay the return to an address.
	grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 200 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
		MinConnectTimeout: 3 * time.Second,
	}),
}

// ParseList returns the entries of a comma-separated list, each of which must be host:port.
// Text without a comma, or the URI of a custom resolver, is returned unchecked as one entry.
func ParseList(text string) ([]string, error) {
	scheme, _, isURI := strings.Cut(text, "://")
	if !strings.Contains(text, ",") || isURI && scheme != "dns" && !strings.Contains(scheme, ",") {
		return []string{text}, nil
	}
	addresses := strings.Split(text, ",")
	for i, entry := range addresses {
		addresses[i] = strings.TrimSpace(entry)
		if addresses[i] == "" {
			return nil, fmt.Errorf("entry %d of %d is empty: remove its comma", i+1, len(addresses))
		}
		if !isHostPort(addresses[i]) {
			return nil, fmt.Errorf("entry %d of %d is %q: expected host:port, such as 127.0.0.1:7420", i+1, len(addresses), addresses[i])
		}
	}
	return addresses, nil
}

func isHostPort(address string) bool {
	host, port, _ := net.SplitHostPort(address) // After an error, port is empty.
	number, err := strconv.ParseUint(port, 10, 16)
	return err == nil && number > 0 && !strings.ContainsAny(host, `/\@?#;"'`) && !strings.ContainsFunc(host, unicode.IsSpace)
}

// List is addresses in order of preference.
type List struct {
	Addresses []string
	// NewConn calls [grpc.NewClient] for address, with options after its own defaults.
	NewConn func(address string, options ...grpc.DialOption) (*grpc.ClientConn, error)
}

// Connect returns a connection to the first address that is ready, and its index. If every
// address fails or ctx ends, the error has the code Unavailable and each address's cause.
func (l List) Connect(ctx context.Context) (*grpc.ClientConn, int, error) {
	return l.connect(ctx, false)
}

// WaitForReady is [List.Connect], but retries the addresses until ctx ends.
func (l List) WaitForReady(ctx context.Context) (*grpc.ClientConn, int, error) {
	return l.connect(ctx, true)
}

func (l List) connect(ctx context.Context, shouldRetry bool) (selected *grpc.ClientConn, index int, err error) {
	var conns []*grpc.ClientConn
	defer func() {
		for _, conn := range conns {
			if conn != selected {
				_ = conn.Close() // Only a second Close fails.
			}
		}
	}()
	for _, address := range l.Addresses {
		conn, err := l.NewConn(address, dialOptions...)
		if err != nil {
			return nil, 0, err
		}
		conns = append(conns, conn)
	}
	if index = waitForSelection(ctx, conns, shouldRetry); index < 0 {
		return nil, 0, l.describeFailure(ctx, conns)
	}
	// During this round trip the address's other replicas become ready too. Without it, every
	// client would choose the replica that answers first. The caller's RPC reports any error.
	ctx, cancel := context.WithTimeout(ctx, preferenceDelay)
	defer cancel()
	_ = checkHealth(ctx, conns[index])
	return conns[index], index, nil
}

// waitForSelection returns the index of the connection to use, or -1 if there is none.
func waitForSelection(ctx context.Context, conns []*grpc.ClientConn, shouldRetry bool) int {
	var watchers sync.WaitGroup
	defer watchers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changes := make(chan struct{}, 1)
	for _, conn := range conns {
		watchers.Go(func() { watchState(ctx, conn, changes) })
	}

	preferenceTimeout, isPreferenceOver := time.After(preferenceDelay), false
	for {
		select {
		case <-changes:
		case <-preferenceTimeout:
			isPreferenceOver = true
		case <-ctx.Done():
			return -1
		}
		isAnyConnecting := false
		for index, conn := range conns {
			state := conn.GetState()
			if state == connectivity.Ready && (!isAnyConnecting || isPreferenceOver) {
				return index
			}
			isAnyConnecting = isAnyConnecting || state != connectivity.TransientFailure
		}
		if !isAnyConnecting && !shouldRetry {
			return -1
		}
	}
}

// watchState keeps conn connecting, and signals each change of its state until ctx ends.
func watchState(ctx context.Context, conn *grpc.ClientConn, changes chan<- struct{}) {
	for {
		state := conn.GetState()
		if state == connectivity.Idle {
			conn.Connect()
		}
		select {
		case changes <- struct{}{}:
		default:
		}
		if !conn.WaitForStateChange(ctx, state) {
			return
		}
	}
}

func (l List) describeFailure(ctx context.Context, conns []*grpc.ClientConn) error {
	// gRPC reveals why a connection failed only in the error of an RPC, which is then immediate.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 50*time.Millisecond)
	defer cancel()
	causes := slices.Clone(l.Addresses)
	for i, conn := range conns {
		if conn.GetState() == connectivity.TransientFailure {
			causes[i] += ": " + status.Convert(checkHealth(ctx, conn)).Message()
		} else {
			causes[i] += ": no response"
		}
	}
	return status.Error(codes.Unavailable, "no address is ready: "+strings.Join(causes, "; "))
}

func checkHealth(ctx context.Context, conn *grpc.ClientConn) error {
	_, err := healthv1.NewHealthClient(conn).Check(ctx, &healthv1.HealthCheckRequest{})
	return err
}
