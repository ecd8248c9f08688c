package outage

import (
	"iter"
	"sync"
	"sync/atomic"

	"github.com/ration/ration/client/internal/rpcerror"
	"github.com/ration/ration/client/internal/stream"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

const maxDenylistSize = 10_000

// failOpenDenylist identifies the requests that must not fail open, because a pause or a
// rejected key denied similar requests before the outage.
//
// A denial does not include the selector of its pause. So every selector that matches a paused
// request is listed, until a matching request gets a response that is not a pause. A pause of
// one user soon lists only that user, and a global pause lists everyone.
type failOpenDenylist struct {
	hasEntries atomic.Bool // lets the usual call skip the lock
	mu         sync.Mutex
	selectors  map[selector]bool
}

// selector matches a user, or the value of a label. The zero value matches every request.
type selector struct{ user, label, value string }

type labeledRequest interface {
	GetUser() string
	GetLabels() map[string]string
}

func iterateSelectors(request labeledRequest) iter.Seq[selector] {
	return func(yield func(selector) bool) {
		if !yield(selector{}) || !yield(selector{user: request.GetUser()}) {
			return
		}
		for label, value := range request.GetLabels() {
			if !yield(selector{label: label, value: value}) {
				return
			}
		}
	}
}

// observeReserve adds or removes the selectors of request, according to its outcome.
func (l *failOpenDenylist) observeReserve(request labeledRequest, outcome stream.Outcome) {
	isDenied := outcome.Result.GetReserve().GetDenial().GetReason() == rationv1.Reason_REASON_PAUSED || rpcerror.IsKeyRejected(outcome.Err)
	if !isDenied && (outcome.Err != nil || !l.hasEntries.Load()) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if isDenied && (l.selectors == nil || len(l.selectors) >= maxDenylistSize) {
		// Only a broad pause denies this many users, and its next denial lists it again.
		l.selectors = map[selector]bool{}
	}
	for s := range iterateSelectors(request) {
		if isDenied {
			l.selectors[s] = true
		} else {
			delete(l.selectors, s)
		}
	}
	l.hasEntries.Store(len(l.selectors) > 0)
}

// containsAny reports whether any listed selector matches request.
func (l *failOpenDenylist) containsAny(request labeledRequest) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for s := range iterateSelectors(request) {
		if l.selectors[s] {
			return true
		}
	}
	return false
}
