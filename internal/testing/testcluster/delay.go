package testcluster

import (
	"context"
	"io"
	"net"
	"time"
)

// StartDelayProxy listens on loopback and forwards connections to target. It delays each response
// by delay. Close the listener to stop it.
func StartDelayProxy(ctx context.Context, target string, delay time.Duration) (net.Listener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	go func() {
		for {
			downstream, err := listener.Accept()
			if err != nil {
				return
			}
			go forward(ctx, downstream, target, delay)
		}
	}()
	return listener, nil
}

func forward(ctx context.Context, downstream net.Conn, target string, delay time.Duration) {
	defer downstream.Close()
	upstream, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(upstream, downstream) // When either side closes, both do.
		_ = upstream.Close()
	}()

	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight := make(chan packet, 4096)
	go func() {
		defer close(inFlight)
		for buffer := make([]byte, 64<<10); ; {
			n, err := upstream.Read(buffer)
			if err != nil {
				return
			}
			inFlight <- packet{append([]byte(nil), buffer[:n]...), time.Now().Add(delay)}
		}
	}()
	for p := range inFlight {
		time.Sleep(time.Until(p.due))
		_, _ = downstream.Write(p.data)
	}
}
