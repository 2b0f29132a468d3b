// Package rpcserver receives ONC RPC calls over TCP and RPC-over-RDMA, and sends their replies. Everything
// here happens on the connection's loop, but a service may fill in a call on another goroutine.
package rpcserver

import (
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// Limits of a call and its reply.
const (
	// MaxPayload is the most data in either.
	MaxPayload = 512 << 10
	// MaxArguments is the most that a call holds besides its data.
	MaxArguments = 8 << 10
	// MaxPrefix is the most that a reply holds in front of a payload, RPC header included.
	MaxPrefix = 160

	maxMessage = MaxPayload + MaxArguments
)

// Service is the programs of one connection.
type Service interface {
	// Serve starts a call, which must end with Finish or Refuse. Args is valid only during Serve, unless
	// Keep or Reserve is called.
	Serve(*Call)
	// Closed follows the end of the connection. Calls under way must still be finished.
	Closed()
}

// Call is one call and its reply.
type Call struct {
	oncrpc.CallHeader
	Args oncrpc.Reader
	// Results starts with the RPC header of a successful reply.
	Results oncrpc.Writer
	// State is the service's own. It stays when the Call is reused on the same connection.
	State any

	conn    *connection
	input   engine.Buffer // holds the call, if it is long
	kept    []byte        // holds the arguments, if they are short
	output  engine.Buffer // headroom, then the payload
	room    int           // the size of the headroom
	payload int
	lent    []byte // the payload, if it is not in output
	direct  bool
	chunks  oncrpc.RDMAHeader
}

type transport interface {
	// headroom returns the bytes that the transport needs in front of a call's payload.
	headroom(*Call) int
	// send sends the reply, and releases the call when that is done.
	send(*Call)
}

// connection is what the transports share.
type connection struct {
	endpoint  *engine.Endpoint
	transport transport
	service   Service
	free      fifo.FreeList[Call]
	greeted   bool
	closed    bool
}

func (c *connection) newCall() *Call {
	call := c.free.Get()
	call.conn, call.payload, call.room, call.direct, call.lent = c, 0, 0, false, nil
	c.endpoint.Hold()
	return call
}

// dispatch serves a whole RPC message.
func (c *Call) dispatch(message []byte) {
	conn := c.conn
	c.Args = oncrpc.Reader{Rest: message}
	outcome, err := c.Decode(&c.Args)
	switch {
	case err != nil:
		conn.endpoint.Close(err)
		c.release()
	case outcome != oncrpc.Success:
		c.Refuse(outcome)
	default:
		if !conn.greeted {
			conn.greeted = true
			conn.endpoint.Established()
		}
		c.Results = c.Results[:0]
		oncrpc.EncodeReply(&c.Results, c.XID, oncrpc.Success)
		conn.service.Serve(c)
	}
}

// Keep makes what is left of Args valid until the call is finished. It may move it.
func (c *Call) Keep() {
	switch {
	case c.input.Bytes != nil:
	case len(c.Args.Rest) <= 1<<10:
		c.kept = append(c.kept[:0], c.Args.Rest...)
		c.Args.Rest = c.kept
	default:
		c.conn.endpoint.Vector.Stage(&c.input, c.Args.Rest)
		c.Args.Rest = c.input.Bytes
	}
}

// Reserve claims a buffer for a payload of up to MaxPayload bytes, and keeps Args, which must be within
// MaxArguments. Like Share.Claim, it reports true if the buffer is there now, and otherwise tells waiter later.
func (c *Call) Reserve(size int, waiter engine.Completer) bool {
	// Waiting for one buffer while holding another could deadlock.
	c.kept = append(c.kept[:0], c.Args.Rest...)
	c.Args.Rest = c.kept
	c.input.Release()
	c.room = c.conn.transport.headroom(c)
	return c.conn.endpoint.Share.Claim(&c.output, max(c.room+size+oncrpc.Padding(size), 4), waiter)
}

// Buffer returns the reserved memory, which holds other peers' old bytes.
func (c *Call) Buffer() []byte { return c.output.Bytes[c.room:] }

// SetPayload ends the reply with the first n bytes of Buffer, and their padding. With direct they are the
// contents of an opaque item, whose length ends Results, and may go to a Write chunk.
func (c *Call) SetPayload(n int, direct bool) {
	c.payload, c.direct = n, direct
	clear(c.Buffer()[n : n+oncrpc.Padding(n)])
}

// CanLend reports whether Lend may stand in for Reserve and SetPayload, for a payload of that size.
func (c *Call) CanLend(size int) bool {
	return size > 0 && oncrpc.Padding(size) == 0 && c.conn.transport.headroom(c) == 0 && c.conn.endpoint.CanLend()
}

// Lend is a direct SetPayload of memory that stays until the loop's AfterFlush tasks run. Finish follows at once.
func (c *Call) Lend(data []byte) { c.lent, c.payload, c.direct = data, len(data), true }

// padded returns the payload with its padding.
func (c *Call) padded() rdma.Local {
	if c.lent != nil {
		return rdma.Local{Bytes: c.lent, Lent: true}
	}
	return c.output.Slice(c.room, c.room+c.payload+oncrpc.Padding(c.payload))
}

// Finish sends the reply.
func (c *Call) Finish() {
	if c.input.Release(); c.conn.closed {
		c.release()
	} else {
		c.conn.transport.send(c)
	}
}

// Refuse replies with a failure of the RPC layer. NoVersion takes the lowest and highest that are served.
func (c *Call) Refuse(outcome oncrpc.Outcome, versions ...uint32) {
	c.Results, c.payload = c.Results[:0], 0
	oncrpc.EncodeReply(&c.Results, c.XID, outcome)
	c.Results.Uint32(versions...)
	c.Finish()
}

func (c *Call) release() {
	c.input.Release()
	c.output.Release()
	c.conn.free.Put(c)
	c.conn.endpoint.Unhold()
}

// releaser frees a call whose reply has left.
type releaser Call

func (r *releaser) Run()           { (*Call)(r).release() }
func (r *releaser) Finished(error) { (*Call)(r).release() }
