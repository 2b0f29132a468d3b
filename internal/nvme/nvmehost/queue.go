package nvmehost

import (
	"context"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nvme"
)

// transport is all that differs between RDMA and TCP.
type transport interface {
	// prepare makes s.data reachable and sets the command's descriptor. If it must wait, it returns false
	// and calls s.prepared later.
	prepare(s *slot) bool
	send(s *slot)
	// finish takes s.data back, after a completion or the end of the connection. It reports whether a
	// success can be believed.
	finish(s *slot, succeeded bool) bool
}

// slot is one command id.
type slot struct {
	command nvme.Command
	queue   *queue
	data    []byte
	sent    bool
	lease   engine.Lease
	moved   int    // TCP: the bytes transferred so far
	sentAt  uint64 // TCP: the stream position after its data

	partner *slot // the other half of a fused pair
	waiting int   // halves that are not yet prepared, counted in the first
	status  nvme.Status
	reply   chan nvme.Completion // of a blocking command
	ranges  [nvme.DSMRangeSize]byte
}

// queue is one connection. Apart from exec, it belongs to that connection's loop.
type queue struct {
	endpoint  *engine.Endpoint
	transport transport
	slots     []*slot // by command id, made as they are needed
	size      int
	inCapsule int
	io        *ioChannel // nil until requests may flow
	failed    func(error)
	cause     error // why it has ended
}

func (q *queue) slot(id int) *slot {
	for len(q.slots) <= id {
		q.slots = append(q.slots, nil)
	}
	if q.slots[id] == nil {
		q.slots[id] = &slot{queue: q}
	}
	return q.slots[id]
}

// inFlight returns the slot that a server names, or nil.
func (q *queue) inFlight(id uint16) *slot {
	if int(id) < len(q.slots) && q.slots[id] != nil && q.slots[id].sent {
		return q.slots[id]
	}
	return nil
}

// start sends a command, and its partner right behind it.
func (q *queue) start(s *slot) {
	s.waiting = 1
	if s.partner != nil {
		s.waiting++
		if q.transport.prepare(s.partner) {
			s.waiting--
		}
	}
	if q.transport.prepare(s) {
		s.prepared()
	}
}

func (s *slot) prepared() {
	if s.command.Fuse() == nvme.FuseSecond {
		s = s.partner
	}
	if s.waiting--; s.waiting > 0 {
		return
	}
	s.sent = true
	s.queue.transport.send(s)
	if s.partner != nil {
		s.partner.sent = true
		s.queue.transport.send(s.partner)
	}
}

func (q *queue) completed(c nvme.Completion) {
	s := q.inFlight(c.ID)
	if s == nil {
		q.endpoint.Close(initiator.ProtocolError("a completion for command %d, which is not in flight", c.ID))
		return
	}
	if !q.transport.finish(s, c.Status == nvme.Success) {
		q.endpoint.Close(initiator.ProtocolError("a completion before all of the command's data"))
		return
	}
	s.sent, s.data = false, nil
	if reply := s.reply; reply != nil {
		s.reply = nil
		reply <- c
	} else {
		q.io.completed(s, c.Status)
	}
}

// Closed implements both kinds of handler.
func (q *queue) Closed(cause error) {
	q.cause = cause
	for _, s := range q.slots {
		if s != nil {
			q.transport.finish(s, false)
			s.data = nil
		}
	}
	q.failed(cause)
}

// exec runs a command off the loop. If ctx ends first, the connection does too.
func (q *queue) exec(ctx context.Context, command nvme.Command, data []byte) (uint64, error) {
	reply := make(chan nvme.Completion, 1)
	q.endpoint.Vector.Call(func() {
		id := 0
		for q.slot(id).reply != nil {
			id++
		}
		if s := q.slot(id); q.cause == nil {
			s.command, s.data, s.reply = command, data, reply
			s.command.SetID(uint16(id))
			q.start(s)
		}
	})
	c, err := q.endpoint.Await(ctx, reply)
	if c.Status != nvme.Success {
		err = c.Status
	}
	return c.Result, err
}
