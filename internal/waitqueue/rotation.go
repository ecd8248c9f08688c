package waitqueue

import (
	"container/list"
	"slices"
)

// rotation is a set of named queues in round-robin order. The zero value is empty.
type rotation[Q any] struct {
	byName map[string]*list.Element
	order  list.List     // of *Q, from the one that was granted a call longest ago
	cursor *list.Element // rotates through order, so that blocked queues at its front starve no others
}

func (r *rotation[Q]) countQueues() int { return r.order.Len() }

// findQueue returns the queue called name, or nil.
func (r *rotation[Q]) findQueue(name string) *Q {
	if e := r.byName[name]; e != nil {
		return e.Value.(*Q)
	}
	return nil
}

func (r *rotation[Q]) addQueue(name string, queue *Q) {
	if r.byName == nil {
		r.byName = map[string]*list.Element{}
	}
	r.byName[name] = r.order.PushBack(queue)
}

func (r *rotation[Q]) removeQueue(name string) {
	r.order.Remove(r.moveCursorPast(name))
	delete(r.byName, name)
}

func (r *rotation[Q]) moveToBack(name string) { r.order.MoveToBack(r.moveCursorPast(name)) }

// moveCursorPast returns the element of the queue called name, which can then be moved or removed.
func (r *rotation[Q]) moveCursorPast(name string) *list.Element {
	e := r.byName[name]
	if r.cursor == e {
		r.cursor = e.Next()
	}
	return e
}

// listQueues returns all the queues, in order.
func (r *rotation[Q]) listQueues() []*Q { return r.selectQueues(r.countQueues(), 0) }

// selectQueues returns up to frontCount queues from the front of the order, and then up to
// cursorCount others from the cursor on.
func (r *rotation[Q]) selectQueues(frontCount, cursorCount int) []*Q {
	selected, next := make([]*Q, 0, min(frontCount+cursorCount, r.countQueues())), r.order.Front()
	for ; next != nil && len(selected) < frontCount; next = next.Next() {
		selected = append(selected, next.Value.(*Q))
	}
	for len(selected) < cap(selected) {
		if r.cursor == nil || slices.Contains(selected, r.cursor.Value.(*Q)) {
			r.cursor = next
		}
		selected = append(selected, r.cursor.Value.(*Q))
		r.cursor = r.cursor.Next()
	}
	return selected
}
