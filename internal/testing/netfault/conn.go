package netfault

import (
	"bytes"
	"net"
	"sync/atomic"
)

// bufferBytes is large enough to read, and so to intercept, most batches in one piece.
const bufferBytes = 128 << 10

// proxiedConn is one connection through the proxy.
type proxiedConn struct {
	downstream, upstream net.Conn // upstream is nil if the dial failed
	dropsTraffic         atomic.Bool
	dropsResponses       atomic.Bool
	closesAtResponse     atomic.Bool
}

func (c *proxiedConn) forwardRequests(selectAction func(request []byte) FaultAction) {
	c.forward(c.downstream, func(data []byte) error {
		switch selectAction(data) {
		case Deliver:
		case CloseBeforeRequest:
			return net.ErrClosed
		case CloseBeforeResponse:
			c.closesAtResponse.Store(true)
		case Truncate:
			c.dropsTraffic.Store(true)
			data = bytes.TrimSuffix(data, syncMessage)
		}
		_, err := c.upstream.Write(data)
		return err
	})
}

func (c *proxiedConn) forwardResponses() {
	c.forward(c.upstream, func(data []byte) error {
		if c.closesAtResponse.Load() {
			return net.ErrClosed
		}
		if c.dropsResponses.Load() {
			return nil
		}
		_, err := c.downstream.Write(data)
		return err
	})
}

func (c *proxiedConn) forward(from net.Conn, deliver func([]byte) error) {
	buffer := make([]byte, bufferBytes)
	for err := error(nil); err == nil; {
		var n int
		if n, err = from.Read(buffer); err == nil && !c.dropsTraffic.Load() {
			err = deliver(buffer[:n])
		}
	}
	if !c.dropsTraffic.Load() {
		c.close()
	}
}

func (c *proxiedConn) close() {
	_ = c.downstream.Close() // Close fails only on a closed connection.
	if c.upstream != nil {
		_ = c.upstream.Close()
	}
}
