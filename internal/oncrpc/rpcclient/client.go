// Package rpcclient makes ONC RPC calls over TCP and RPC-over-RDMA. A connection belongs to its loop, and does
// not reconnect: its owner sends the calls again, with the same XID, on a new one.
package rpcclient

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

// replyOverhead is the most that a reply has besides its data, unless a call says otherwise.
const replyOverhead = 512

// Handler is the owner of a call.
type Handler interface {
	// Replied ends a call, never during Start. The results are valid only during it. If the call has In, its
	// data is there, Placed is set, and the results end with its length.
	Replied(results *oncrpc.Reader, err error)
}

// Call is one call, and can be used again once it has ended. It has at most one of Out, In and MaxReply, and
// then arguments of no more than 150 bytes.
type Call struct {
	// Message is the RPC header and the arguments.
	Message oncrpc.Writer
	// Out is the contents of an opaque item whose length ends Message.
	Out []byte
	// In takes the contents of the opaque item that ends the results.
	In []byte
	// SkipToData reads the results up to that item's length, and reports false if they have no such item.
	SkipToData func(*oncrpc.Reader) bool
	// MaxReply is the most bytes of the results, if that can be over 400.
	MaxReply int
	Handler  Handler
	// Placed is the number of bytes in In.
	Placed int

	xid    uint32
	next   *Call // in its bucket
	sentAt uint64
	rdmaState
}

type transport interface{ start(*Call) }

// Conn is one connection.
type Conn struct {
	*engine.Endpoint
	transport transport
	pending   [512]*Call // by XID
	onClosed  func(error)
	cause     error
	cursor    oncrpc.Reader // lives here so that handing it out allocates nothing
}

// Start sends a call. If the connection ends first, its handler is not told.
func (c *Conn) Start(call *Call) {
	if c.cause != nil {
		return
	}
	call.xid, call.Placed = binary.BigEndian.Uint32(call.Message), 0
	bucket := &c.pending[call.xid%uint32(len(c.pending))]
	call.next, *bucket = *bucket, call
	c.transport.start(call)
}

// find returns the link that points to a pending call, or to nil.
func (c *Conn) find(xid uint32) **Call {
	link := &c.pending[xid%uint32(len(c.pending))]
	for *link != nil && (*link).xid != xid {
		link = &(*link).next
	}
	return link
}

func (c *Conn) closed(cause error) {
	c.cause = cause
	c.onClosed(cause)
}

// locateData returns where in a reply, or in its beginning, the data of call.In starts, and its length.
func (c *Conn) locateData(call *Call, reply []byte) (at, length int, found bool) {
	r := &c.cursor
	*r = oncrpc.Reader{Rest: reply}
	if call.In == nil || oncrpc.DecodeReply(r) != nil || !call.SkipToData(r) {
		return 0, 0, false
	}
	length = int(r.Enum(uint32(len(call.In))))
	return len(reply) - len(r.Rest), length, !r.Bad
}

// deliver ends a call. If placed is negative, any data is still in the reply.
func (c *Conn) deliver(call *Call, reply []byte, placed int, err error) {
	if at, length, found := c.locateData(call, reply); found && placed < 0 && length <= len(reply)-at {
		call.Placed, reply = copy(call.In, reply[at:at+length]), reply[:at]
	} else if found && length <= placed && placed <= length+oncrpc.Padding(length) {
		call.Placed = length
	}
	*c.find(call.xid) = call.next
	if c.cursor = (oncrpc.Reader{Rest: reply}); err == nil {
		err = oncrpc.DecodeReply(&c.cursor)
	}
	call.Handler.Replied(&c.cursor, err)
}

type waiter struct {
	decode func(*oncrpc.Reader) error
	done   chan error
}

func (w *waiter) Replied(results *oncrpc.Reader, err error) {
	if err == nil {
		err = Decode(results, w.decode)
	}
	w.done <- err
}

// Decode runs decode, and fails if the results were malformed.
func Decode(results *oncrpc.Reader, decode func(*oncrpc.Reader) error) error {
	if err := decode(results); !results.Bad {
		return err
	}
	return oncrpc.ErrMalformed
}

// Do makes a call from off the loop, and waits. Decode runs on the loop. If ctx ends, so does the connection.
func (c *Conn) Do(ctx context.Context, call *Call, decode func(*oncrpc.Reader) error) error {
	w := &waiter{decode, make(chan error, 1)}
	call.Handler = w
	c.Vector.Call(func() { c.Start(call) })
	outcome, err := c.Await(ctx, w.done)
	return cmp.Or(err, outcome)
}
