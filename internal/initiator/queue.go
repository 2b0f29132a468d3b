package initiator

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// Queue submits requests and reaps them, in any order, without allocating. One goroutine at a time may use
// it. That goroutine does the I/O itself whenever it can: a poll queue never sleeps, and an event-driven
// one sleeps until the network wakes it.
type Queue struct {
	lane        *lane
	staged      []*Request
	outstanding int
	waiter      reactor.Waiter
	watched     <-chan struct{} // the context whose end signals waiter
	unwatch     func() bool
	woken       atomic.Bool // by the descriptor of WakeOn

	mu     sync.Mutex
	inbox  []*Request
	outbox fifo.Queue[*Request]

	// On the loop:
	taken, done []*Request
}

// Queue returns a new queue on the session's index-th event-driven or polled connection.
func (s *Session) Queue(index int, polled bool) (*Queue, error) {
	lanes := s.lanesOf(polled)
	if index < 0 || index >= len(lanes) {
		return nil, fmt.Errorf("there is no queue %d: the device was opened with %d of this kind", index, len(lanes))
	}
	return &Queue{lane: lanes[index]}, nil
}

func (s *Session) lanesOf(polled bool) []*lane {
	if polled {
		return s.lanes[s.options.Queues:]
	}
	return s.lanes[:s.options.Queues]
}

// Submit adds a request. It leaves with the next Poll or Wait, together with the others.
func (q *Queue) Submit(r *Request) {
	r.owner = q
	q.staged = append(q.staged, r)
	q.outstanding++
}

// Outstanding returns the number of requests submitted and not yet reaped.
func (q *Queue) Outstanding() int { return q.outstanding }

// Poll sends what was submitted, fills done with finished requests, and returns their number. It never
// waits. While no path is connected it returns 0, until the reconnect succeeds or the requests fail.
func (q *Queue) Poll(done []*Request) int {
	s := q.lane.session
	if s.enter() {
		q.lane.vector.Visit(q.handOver())
		s.use.RUnlock()
	} else {
		q.failStaged()
	}
	return q.reap(done)
}

// Wait is Poll, but waits for at least one request if any is outstanding. If ctx ends first it returns
// that error, and the requests stay in flight: reap them, or close the device, before reusing their Data.
func (q *Queue) Wait(ctx context.Context, done []*Request) (int, error) {
	q.mu.Lock()
	ready := q.outbox.Len() > 0
	q.mu.Unlock()
	if ready || q.outstanding == 0 || len(done) == 0 {
		return q.Poll(done), nil
	}
	s := q.lane.session
	if !s.enter() {
		return q.Poll(done), nil
	}
	defer s.use.RUnlock()
	q.watch(ctx)
	for ctx.Err() == nil {
		q.lane.vector.Wait(q.handOver(), &q.waiter, q.lane.polled)
		if n := q.reap(done); n > 0 || q.woken.Swap(false) {
			return n, nil
		}
	}
	return 0, ctx.Err()
}

// WakeOn makes Wait return, perhaps with no request, whenever a descriptor has something new to read. So one
// goroutine can serve both. Call stop before closing the descriptor or the device.
func (q *Queue) WakeOn(fd int) (stop func(), err error) {
	v := q.lane.vector
	err = ErrClosed
	v.Call(func() {
		err = v.Watch(fd, reactor.Readable|reactor.OnlyNews, reactor.HandlerFunc(func(reactor.Events) {
			q.woken.Store(true)
			v.Signal(&q.waiter)
		}))
	})
	return func() { v.Call(func() { v.Unwatch(fd) }) }, err
}

// watch keeps its registration while the same context is passed, which saves an allocation per call.
func (q *Queue) watch(ctx context.Context) {
	if ctx.Done() == q.watched {
		return
	}
	if q.unwatch != nil {
		q.unwatch()
	}
	q.watched, q.unwatch = ctx.Done(), context.AfterFunc(ctx, q.wake)
}

// wake makes Wait look at its context.
func (q *Queue) wake() {
	v := q.lane.vector
	v.Post(reactor.Func(func() { v.Signal(&q.waiter) }))
}

// handOver moves the staged requests to where the loop finds them, and returns the task that does.
func (q *Queue) handOver() reactor.Task {
	if len(q.staged) == 0 {
		return nil
	}
	q.mu.Lock()
	q.inbox = append(q.inbox, q.staged...)
	q.mu.Unlock()
	q.staged = q.staged[:0]
	return (*queueSubmitter)(q)
}

func (q *Queue) failStaged() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range q.staged {
		r.Err = ErrClosed
		q.outbox.Push(r)
	}
	q.staged = q.staged[:0]
}

func (q *Queue) reap(done []*Request) int {
	q.mu.Lock()
	n := min(len(done), q.outbox.Len())
	for i := range n {
		done[i] = q.outbox.Pop()
	}
	q.mu.Unlock()
	q.outstanding -= n
	return n
}

type queueSubmitter Queue

func (s *queueSubmitter) Run() {
	q := (*Queue)(s)
	q.mu.Lock()
	q.inbox, q.taken = q.taken[:0], q.inbox
	q.mu.Unlock()
	for _, r := range q.taken {
		q.lane.submit(r)
	}
}

func (q *Queue) finished(r *Request) {
	if len(q.done) == 0 {
		q.lane.vector.AfterFlush((*queuePublisher)(q))
	}
	q.done = append(q.done, r)
}

type queuePublisher Queue

func (p *queuePublisher) Run() {
	q := (*Queue)(p)
	q.mu.Lock()
	for _, r := range q.done {
		q.outbox.Push(r)
	}
	q.mu.Unlock()
	q.done = q.done[:0]
	q.lane.vector.Signal(&q.waiter)
}
