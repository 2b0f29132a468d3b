package initiator

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/reactor"
)

// callWindow is how many pieces of one large call are in flight at once.
const callWindow = 16

// calls is the session's state for blocking calls.
type calls struct {
	pool sync.Pool
	turn atomic.Uint32

	// abandoned counts the writes whose callers gave up. Later writes wait for them, or they might be overtaken.
	abandoned atomic.Int32
	mu        sync.Mutex
	settled   chan struct{} // closed when abandoned drops to zero
}

// call is one blocking operation, cut into pieces that the server accepts.
type call struct {
	lane    *lane
	rest    Request // what is not yet submitted
	pieces  [callWindow]Request
	limit   int64
	active  int
	err     error
	waiter  reactor.Waiter
	done    atomic.Bool
	orphan  bool // on the loop: the caller has left
	counted bool // it is among the abandoned writes
	filling bool // pieces are left to submit
}

// Do runs an operation of any size and waits for it, on a poll queue if urgent and the session has one.
// If ctx ends first, Data is free at once, and a write may still happen, but before any later one.
func (s *Session) Do(ctx context.Context, r *Request, urgent bool) error {
	if !s.enter() {
		return ErrClosed
	}
	defer s.use.RUnlock()
	if r.Op != Read {
		if err := s.calls.awaitAbandoned(ctx); err != nil {
			return err
		}
	}
	c := s.newCall(r, urgent)
	v := c.lane.vector
	if ctx.Done() == nil {
		v.Wait(c, &c.waiter, c.lane.polled)
		err := c.err
		c.rest = Request{}
		s.calls.pool.Put(c)
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	// The transfer may outlive this call, so it gets memory of its own.
	private := bytes.Clone(r.Data)
	c.rest.Data = private
	stop := context.AfterFunc(ctx, func() { v.Post((*abandoner)(c)) })
	v.Wait(c, &c.waiter, c.lane.polled)
	stop()
	if !c.done.Load() {
		return ctx.Err()
	}
	if r.Op == Read && c.err == nil {
		copy(r.Data, private)
	}
	return c.err
}

func (s *Session) newCall(r *Request, urgent bool) *call {
	c, _ := s.calls.pool.Get().(*call)
	if c == nil {
		c = new(call)
	}
	lanes := s.lanesOf(urgent && s.options.PollQueues > 0)
	if c.lane = lanes[0]; len(lanes) > 1 {
		c.lane = lanes[int(s.calls.turn.Add(1))%len(lanes)]
	}
	c.rest, c.err, c.limit = *r, nil, 0
	c.done.Store(false)
	if r.Op == Read || r.Op == Write {
		c.rest.Length = int64(len(r.Data))
	}
	if r.Op != Flush && r.Op < CompareAndWrite {
		c.limit = s.info.Load().limit(r.Op)
	}
	return c
}

// Run submits the first pieces.
func (c *call) Run() {
	if c.orphan {
		return
	}
	c.active++ // so that pieces which fail at once do not end the call early
	for i := range c.pieces {
		if !c.submit(&c.pieces[i]) {
			break
		}
	}
	c.leave()
}

// submit sends the next piece, and reports whether there is another.
func (c *call) submit(piece *Request) bool {
	*piece = c.rest
	piece.owner = c
	more := c.limit > 0 && c.rest.Length > c.limit
	if more {
		piece.Length = c.limit
		c.rest.Offset, c.rest.Length = c.rest.Offset+c.limit, c.rest.Length-c.limit
		if piece.Data != nil {
			piece.Data, c.rest.Data = piece.Data[:c.limit], piece.Data[c.limit:]
		}
	}
	c.filling = more
	c.active++
	c.lane.submit(piece)
	return c.filling && c.err == nil
}

func (c *call) finished(piece *Request) {
	if piece.Data = nil; c.err == nil {
		c.err = piece.Err
	}
	if c.filling && c.err == nil && !c.orphan {
		c.submit(piece)
	}
	c.leave()
}

func (c *call) leave() {
	if c.active--; c.active == 0 {
		c.lane.vector.AfterFlush((*callPublisher)(c))
	}
}

// callPublisher returns the call once nothing that was lent to a connection refers to the caller's slice.
type callPublisher call

func (c *callPublisher) Run() {
	if !c.orphan {
		c.done.Store(true)
		c.lane.vector.Signal(&c.waiter)
	} else if c.counted {
		c.lane.session.calls.settle()
	}
}

type abandoner call

func (c *abandoner) Run() {
	if c.done.Load() {
		return
	}
	if c.orphan, c.counted = true, c.active > 0 && c.rest.Op != Read; c.counted {
		c.lane.session.calls.abandon()
	}
	c.lane.vector.Signal(&c.waiter)
}

func (c *calls) abandon() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.abandoned.Add(1) == 1 {
		c.settled = make(chan struct{})
	}
}

func (c *calls) settle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.abandoned.Add(-1) == 0 {
		close(c.settled)
	}
}

func (c *calls) awaitAbandoned(ctx context.Context) error {
	if c.abandoned.Load() == 0 {
		return nil
	}
	c.mu.Lock()
	settled := c.settled
	c.mu.Unlock()
	select {
	case <-settled:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
