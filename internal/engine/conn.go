package engine

import (
	"bytes"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// maxBacklog bounds the posts that wait for room in a send queue. A peer within its credits stays far below.
const maxBacklog = 1 << 15

var errBacklog = errors.New("the peer sends commands faster than it takes their replies")

// Message is what a receive brought.
type Message struct {
	// Data is valid only during Received. For a WRITE with immediate it is empty, unless that has passed
	// through (see rdma.PassThrough) and has not been copied to Address.
	Data         []byte
	Address      uint64
	Immediate    uint32
	HasImmediate bool
}

// Handler is a protocol's end of a Conn.
type Handler interface {
	Received(m Message)
	// Closed is the last call. The QP is destroyed, and every post and wait for a buffer has finished.
	Closed(cause error)
}

// Conn is an RDMA connection on a vector.
type Conn struct {
	Endpoint
	Device rdma.Device
	Caps   rdma.Caps

	handler  Handler
	link     rdma.Link
	qp       rdma.QP
	binder   rdma.Binder // software only
	number   uint32
	id       uint64
	cq       *completionQueue
	reserved int
	receives *receiveRing // private; nil on an SRQ
	cause    error
	dead     bool
	setup    chan struct{} // closed once the handshake no longer uses link

	sendDepth  int
	posted     fifo.Queue[postedSend] // one per occupied slot of the send queue
	retired    int                    // the sequence number of the first of posted
	covered    int                    // how many of posted a completion has covered
	unsignaled int
	backlog    fifo.Queue[deferredSend]
	request    rdma.Send
}

type postedSend struct {
	done    Completer // often nil
	reading bool      // a READ whose own completion has not come
}

type deferredSend struct {
	send rdma.Send
	done Completer
}

// Send posts a message: inline, which is copied and at most rdma.MaxInline bytes, and then data.
//
// For all posts: done, if not nil, is told when the memory is free again, never during the call. It also
// covers all earlier posts. It gets an error only once the connection is gone.
func (c *Conn) Send(inline []byte, data rdma.Local, done Completer) {
	c.post(c.prepare(rdma.OpSend, inline, &data), done)
}

// SendInvalidate is Send that also invalidates a key which the peer has offered for that, and so saves the peer
// a request and its completion. With a zero key, or on a device that cannot, it is a plain Send.
func (c *Conn) SendInvalidate(inline []byte, data rdma.Local, key uint32, done Completer) {
	s := c.prepare(rdma.OpSend, inline, &data)
	if key != 0 && c.Caps.Invalidates {
		s.Op, s.Remote.Key = rdma.OpSendInvalidate, key
	}
	c.post(s, done)
}

// Write posts one RDMA WRITE of inline and then data.
func (c *Conn) Write(inline []byte, data rdma.Local, to rdma.Remote, done Completer) {
	s := c.prepare(rdma.OpWrite, inline, &data)
	s.Remote = to
	c.post(s, done)
}

// WriteImmediate is Write with a value that the peer receives as a Message, and with inline behind data,
// where RTRS has its header. It needs Caps.Immediate.
func (c *Conn) WriteImmediate(inline []byte, data rdma.Local, to rdma.Remote, immediate uint32, done Completer) {
	s := c.prepare(rdma.OpWriteImmediate, inline, &data)
	s.InlineLast, s.Remote, s.Immediate = true, to, immediate
	c.post(s, done)
}

// prepare sets only the fields that every kind of request has, which is measurably cheaper than replacing them all.
func (c *Conn) prepare(op rdma.Op, inline []byte, data *rdma.Local) *rdma.Send {
	s := &c.request
	s.Op, s.InlineLast = op, false
	s.Inline = inline
	s.Data.Bytes = data.Bytes
	s.Data.Key, s.Data.Lent, s.Data.Given = data.Key, data.Lent, data.Given
	return s
}

// Push writes data to a peer's scatter list, which must have room for it. Data is free again once a later
// post has finished.
func (c *Conn) Push(data rdma.Local, to []rdma.Remote) { c.move(rdma.OpWrite, data, to, nil) }

// Fetch fills data, which must not be empty, from a peer's scatter list, which must hold enough. READs
// beyond what the peer allows wait their turn.
func (c *Conn) Fetch(data rdma.Local, from []rdma.Remote, done Completer) {
	c.move(rdma.OpRead, data, from, done)
}

func (c *Conn) move(op rdma.Op, data rdma.Local, list []rdma.Remote, done Completer) {
	for at := 0; at < len(data.Bytes); list = list[1:] {
		end := min(at+int(list[0].Length), len(data.Bytes))
		if end == at {
			continue
		}
		s := c.prepare(op, nil, &data)
		s.Data.Bytes, s.Remote = data.Bytes[at:end], list[0]
		if at = end; at < len(data.Bytes) {
			c.post(s, nil)
		} else {
			c.post(s, done)
		}
	}
}

// post defers what does not fit in the send queue. Nothing is dropped.
func (c *Conn) post(s *rdma.Send, done Completer) {
	if c.cause == nil && c.backlog.Len() == 0 && c.posted.Len() < c.sendDepth {
		c.postNow(s, done)
		return
	}
	waiting := deferredSend{*s, done}
	waiting.send.Inline = bytes.Clone(s.Inline)
	if s.Data.Lent && c.cause == nil {
		waiting.send.Data = rdma.Local{Bytes: make([]byte, len(s.Data.Bytes))}
		if !offheap.Copy(waiting.send.Data.Bytes, s.Data.Bytes) { // a mapped file has shrunk
			c.Close(unix.EFAULT)
		}
	}
	c.backlog.Push(waiting)
	if c.dead {
		c.Vector.Defer(reactor.Func(c.failPosts))
	} else if c.backlog.Len() > maxBacklog {
		c.Close(errBacklog)
	}
}

func (c *Conn) postNow(s *rdma.Send, done Completer) {
	// Only a completion frees slots, so some posts are signaled although nobody waits for them.
	c.unsignaled++
	s.Signaled = done != nil || s.Op == rdma.OpRead || c.unsignaled > c.sendDepth/4 || c.Caps.KeepsUnsignaledData && len(s.Data.Bytes) > 0
	if s.Signaled {
		c.unsignaled = 0
	}
	s.ID = idSend | c.id | uint64(c.retired+c.posted.Len())&idNumberMask
	c.posted.Push(postedSend{done, s.Op == rdma.OpRead})
	c.qp.PostSend(s)
}

func (c *Conn) sent(status rdma.Status, sequence int) {
	if status != rdma.Success {
		c.fail(status)
		return
	}
	if index := (sequence - c.retired) & idNumberMask; index < c.posted.Len() {
		c.posted.At(index).reading, c.covered = false, max(c.covered, index+1)
	}
	for c.covered > 0 && !c.posted.At(0).reading {
		c.retired++
		c.covered--
		if done := c.posted.Pop().done; done != nil {
			done.Finished(nil)
		}
	}
	for c.cause == nil && c.backlog.Len() > 0 && c.posted.Len() < c.sendDepth {
		waiting := c.backlog.Pop()
		c.request = waiting.send
		c.postNow(&c.request, waiting.done)
	}
}

func (c *Conn) received(wc *rdma.Completion, buffer []byte) {
	switch {
	case wc.Status != rdma.Success:
		c.fail(wc.Status)
	case c.cause != nil:
	case wc.Written:
		c.handler.Received(Message{wc.Message, wc.Address, wc.Immediate, true})
	case wc.Message != nil:
		c.handler.Received(Message{Data: wc.Message})
	default:
		c.handler.Received(Message{buffer[:wc.Length], 0, wc.Immediate, wc.HasImmediate})
	}
}

func (c *Conn) fail(status rdma.Status) {
	if status == rdma.Flushed { // the consequence of an end, not its cause
		c.Close(fmt.Errorf("%w by the peer", ErrFinished))
	} else {
		c.Close(status)
	}
}

// Closing reports whether the connection is ending or gone.
func (c *Conn) Closing() bool { return c.cause != nil }

// canLend keeps room for the loan's own posts, since lent data that has to wait is copied.
func (c *Conn) canLend() bool {
	return c.Caps.Software && c.posted.Len() < c.sendDepth-c.sendDepth/16 && !c.qp.Congested()
}

func (c *Conn) end(cause error) {
	if c.cause == nil {
		c.cause = cause
		c.qp.Disconnect(cause)
	}
}

// stopped begins the teardown. Nothing is released before the QP is destroyed, when no DMA can follow.
func (c *Conn) stopped(cause error) {
	c.cq.drain() // some cards discard a QP's completions with it, and the SRQ buffers that they name
	if c.cause == nil {
		c.cause = cause
	}
	go func() {
		<-c.setup
		c.qp.Close()
		c.link.Close()
		c.Vector.Call(func() { c.cq.detach(c) })
		c.releaseQueues()
		c.Vector.Post(reactor.Func(c.destroyed))
	}()
}

func (c *Conn) destroyed() {
	c.dead = true
	if c.receives != nil {
		c.Vector.counters.ReceiveBytes -= len(c.receives.memory)
	}
	c.failPosts()
	c.leave(c.cause, c.handler.Closed)
}

func (c *Conn) failPosts() {
	for c.posted.Len()+c.backlog.Len() > 0 {
		var done Completer
		if c.posted.Len() > 0 {
			done = c.posted.Pop().done
		} else {
			done = c.backlog.Pop().done
		}
		if done != nil {
			done.Finished(c.cause)
		}
	}
}
