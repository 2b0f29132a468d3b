package ibverbs

import (
	"encoding/binary"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// mostForOneRequest is how many completions a lone request may bring at once.
const mostForOneRequest = 3

// cq is a completion queue with a channel of its own, whose descriptor wakes the loop.
type cq struct {
	loop            *reactor.Loop
	context         *cContext
	handle, channel uintptr
	fd              int
	armed, fired    bool
	events          uintptr // taken, and acknowledged only at the end, since that takes a lock
	raw             []cCompletion
	stack           native.Stack // its queue pairs use it too
	ignored         [2]uintptr
}

func (d *device) NewCQ(loop *reactor.Loop, vector, entries int, _ func()) (rdma.CQ, error) {
	c := &cq{loop: loop, context: d.context}
	var err error
	if c.stack, err = native.NewStack(); err != nil {
		return nil, err
	}
	if c.channel, err = lib.createChannel.Create(addressOf(d.context)); err != nil {
		c.stack.Free()
		return nil, fmt.Errorf("cannot create a completion channel: %w", err)
	}
	c.fd = int(native.Pointer[cChannel](c.channel).fd)
	if c.handle, err = lib.createCQ.Create(addressOf(d.context), uintptr(entries), 0, c.channel, uintptr(vector)); err != nil {
		lib.destroyChannel.Call(c.channel)
		c.stack.Free()
		return nil, pin("a completion queue", 64*entries, err)
	}
	if err = unix.SetNonblock(c.fd, true); err == nil {
		loop.Call(func() { err = loop.Watch(c.fd, reactor.Readable|reactor.OnlyNews, c) })
	}
	if err != nil {
		c.destroy()
		return nil, err
	}
	return c, nil
}

// Ready leaves the event for Arm to take, so that no request waits for that system call. The loop polls next.
func (c *cq) Ready(reactor.Events) { c.armed, c.fired = false, true }

func (c *cq) Arm() {
	if c.fired {
		c.fired = false
		if c.stack.Call(lib.getEvent, c.channel, addressOf(&c.ignored[0]), addressOf(&c.ignored[1])) == 0 {
			c.events++
		}
	}
	if !c.armed {
		c.armed = c.stack.Call(native.Func(c.context.notifyCQ), c.handle, 0, 0) == 0
	}
}

func (c *cq) Poll(into []rdma.Completion) int {
	if len(c.raw) < len(into) {
		c.raw = make([]cCompletion, len(into))
	}
	n := max(int(c.stack.Call(native.Func(c.context.pollCQ), c.handle, uintptr(len(into)), addressOf(unsafe.SliceData(c.raw)))), 0)
	if n > mostForOneRequest {
		c.loop.SpinBriefly()
	}
	for i := range n {
		raw := &c.raw[i]
		written := raw.opcode == wcReceiveWritten
		into[i] = rdma.Completion{
			ID: raw.id, QP: raw.qp, Length: raw.length, Status: rdma.Status(raw.status),
			Immediate: binary.BigEndian.Uint32(raw.immediate[:]), HasImmediate: written || raw.flags&wcWithImmediate != 0, Written: written,
		}
	}
	return n
}

func (c *cq) Close() {
	c.loop.Call(func() { c.loop.Unwatch(c.fd) })
	c.destroy()
}

func (c *cq) destroy() {
	lib.ackCQ.Call(c.handle, c.events)
	lib.destroyCQ.Call(c.handle)
	lib.destroyChannel.Call(c.channel)
	c.stack.Free()
}
