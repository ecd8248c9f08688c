// Package netfault is a TCP proxy on loopback that injects faults. A test can drop traffic, close
// connections, change the target, or intercept one request of Postgres's protocol.
package netfault

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Proxy forwards connections to a target.
type Proxy struct {
	listener    net.Listener
	running     sync.WaitGroup
	interceptor atomic.Pointer[interceptor]

	mu           sync.Mutex
	target       string
	conns        map[*proxiedConn]struct{} // nil once closed
	dropsTraffic bool
}

// Listen starts a proxy.
func Listen(ctx context.Context, target string) (*Proxy, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &Proxy{listener: listener, target: target, conns: map[*proxiedConn]struct{}{}}
	p.running.Go(func() {
		for {
			downstream, err := listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.serve(downstream) })
		}
	})
	return p, nil
}

// Addr returns the address on which the proxy listens.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// SetTarget forwards new connections to target. If target is empty, they are closed.
func (p *Proxy) SetTarget(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}

// DropTraffic discards all data on the open connections, and on new ones until
// [Proxy.RestoreTraffic]. Neither side of such a connection sees that the other has closed it.
func (p *Proxy) DropTraffic() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropsTraffic = true
	for c := range p.conns {
		c.dropsTraffic.Store(true)
	}
}

// RestoreTraffic forwards new connections again. The existing ones keep dropping their data, as
// when a router has lost their state.
func (p *Proxy) RestoreTraffic() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropsTraffic = false
}

// DropResponses discards all further responses on the open connections. Requests still arrive.
func (p *Proxy) DropResponses() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.conns {
		c.dropsResponses.Store(true)
	}
}

// CloseConnections closes every connection.
func (p *Proxy) CloseConnections() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.conns {
		c.close()
	}
	clear(p.conns)
}

// Close stops the proxy.
func (p *Proxy) Close() {
	_ = p.listener.Close() // Close fails only on a closed listener.
	p.mu.Lock()
	conns := p.conns
	p.conns = nil
	p.mu.Unlock()
	for c := range conns {
		c.close()
	}
	p.running.Wait()
}

// FaultAction is what [Proxy.InterceptRequest] does with a request.
type FaultAction int

// The actions.
const (
	Deliver             FaultAction = iota // forward the request
	CloseBeforeRequest                     // close the connection instead of forwarding the request
	CloseBeforeResponse                    // forward it, and close the connection instead of forwarding the response
	Truncate                               // forward all but the final Sync message, then drop the connection's traffic
)

// syncMessage ends a pipeline of Postgres's protocol.
var syncMessage = []byte{'S', 0, 0, 0, 4}

type interceptor struct {
	marker  []byte
	action  FaultAction
	onMatch func()
	matched chan struct{}
}

// InterceptRequest applies action to the next request that contains marker. It calls onMatch,
// unless that is nil, before it forwards any of the request, and then closes the returned channel.
func (p *Proxy) InterceptRequest(marker string, action FaultAction, onMatch func()) <-chan struct{} {
	t := &interceptor{marker: []byte(marker), action: action, onMatch: onMatch, matched: make(chan struct{})}
	p.interceptor.Store(t)
	return t.matched
}

func (p *Proxy) selectAction(request []byte) FaultAction {
	t := p.interceptor.Load()
	if t == nil || !bytes.Contains(request, t.marker) || !bytes.HasSuffix(request, syncMessage) || !p.interceptor.CompareAndSwap(t, nil) {
		return Deliver
	}
	if t.onMatch != nil {
		t.onMatch()
	}
	close(t.matched)
	return t.action
}

func (p *Proxy) serve(downstream net.Conn) {
	p.mu.Lock()
	target := p.target
	p.mu.Unlock()
	upstream, err := (&net.Dialer{Timeout: time.Second}).DialContext(context.Background(), "tcp", target)
	c := &proxiedConn{downstream: downstream, upstream: upstream}

	p.mu.Lock()
	c.dropsTraffic.Store(p.dropsTraffic)
	isOpen := p.conns != nil && (err == nil || p.dropsTraffic)
	if isOpen {
		p.conns[c] = struct{}{}
	}
	p.mu.Unlock()
	switch {
	case !isOpen:
		c.close()
	case err == nil:
		p.running.Go(c.forwardResponses)
		c.forwardRequests(p.selectAction)
	}
	if !c.dropsTraffic.Load() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.conns, c)
	}
}
