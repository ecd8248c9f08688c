package proxy

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ration/ration/internal/httpserver"
)

const (
	// minBufferedBytes is the capacity for the bodies of all the requests whose response has not
	// started. It is raised to hold minBufferedBodies of the largest size.
	minBufferedBytes  = 256 << 20
	minBufferedBodies = 8

	// These sizes are small, because each open stream holds one buffer for copying, and two for its upstream connection.
	streamBufferBytes     = 2 << 10
	connectionBufferBytes = 1536

	documentBufferBytes = 32 << 10
)

var errBuffersFull = errors.New("the request bodies in memory have reached their limit")

// countedBody adds what it reads to a total of all requests, and fails once that exceeds capacity.
// It counts the bytes received and not those declared, so a request that sends nothing holds nothing.
type countedBody struct {
	source    io.Reader
	total     *atomic.Int64
	capacity  int64
	byteCount int64
}

func (b *countedBody) Read(p []byte) (int, error) {
	n, err := b.source.Read(p)
	if b.byteCount += int64(n); b.total.Add(int64(n)) > b.capacity {
		return n, errBuffersFull
	}
	return n, err
}

// releaseBytes subtracts what b has added to the total.
func (b *countedBody) releaseBytes() {
	if b.byteCount > 0 {
		b.total.Add(-b.byteCount)
		b.byteCount = 0
	}
}

// bufferPool implements [net/http/httputil.BufferPool].
type bufferPool struct{ pool sync.Pool }

var streamBuffers, documentBuffers = newBufferPool(streamBufferBytes), newBufferPool(documentBufferBytes)

func newBufferPool(size int) *bufferPool {
	return &bufferPool{sync.Pool{New: func() any { return new(make([]byte, size)) }}}
}

func (p *bufferPool) Get() []byte       { return *p.pool.Get().(*[]byte) }
func (p *bufferPool) Put(buffer []byte) { p.pool.Put(&buffer) }

// deadlineWriter has a deadline only while it writes. A stream can then last for any time, but a
// caller that stops reading cannot keep its reservation open.
type deadlineWriter struct{ http.ResponseWriter }

// WriteHeader drops informational responses, which the reverse proxy would forward unredacted.
func (w deadlineWriter) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w deadlineWriter) Write(p []byte) (int, error) {
	w.startDeadline()
	defer w.clearDeadline()
	return w.ResponseWriter.Write(p)
}

// FlushError is the method that [http.ResponseController] calls.
func (w deadlineWriter) FlushError() error {
	w.startDeadline()
	defer w.clearDeadline()
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w deadlineWriter) startDeadline() { w.setDeadline(time.Now().Add(httpserver.WriteTimeout)) }

// clearDeadline is needed because under HTTP/2 a deadline resets the stream even if no write is waiting.
func (w deadlineWriter) clearDeadline() { w.setDeadline(time.Time{}) }

func (w deadlineWriter) setDeadline(deadline time.Time) {
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(deadline) // If the connection is closed, the write fails too.
}
