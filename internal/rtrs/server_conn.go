package rtrs

import (
	"bytes"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// maxMessage is how much of a user message is kept.
const maxMessage = 288

// A reply looks for its twin at this interval, and gives up on the twin's path after twinPatience.
const (
	twinInterval = time.Millisecond
	twinPatience = time.Second
)

var errEarly = errors.New("a request came before its path was set up")

// serverConn is one connection of a path, and belongs to its loop.
type serverConn struct {
	path      *serverPath
	conn      *engine.Conn
	index     int
	handler   ConnHandler
	heartbeat heartbeat
	admitting *Request // the write whose header is yet to be erased
}

// Request is what a client has put in a chunk. It belongs to the handler from Serve until Reply.
type Request struct {
	// Write says that Data came from the client. Otherwise it is room for the reply's data.
	Write bool
	// Transient says that a write's Data never went to the chunk, and is valid only during Serve.
	Transient bool
	// Message is a copy. Data is the chunk itself, which the client can change at any time.
	Message []byte
	Data    rdma.Local
	// State is the handler's own, and stays with the chunk.
	State any

	busy          atomic.Bool
	conn          *serverConn
	chunk, offset int
	header        header
	errno         unix.Errno
	timer         reactor.Timer
	heldSince     time.Duration
	message       [maxMessage]byte
}

// establish lets the connection stay. A software client keeps nudging a peer that it has not heard from, which
// an idle I/O connection would be, so that is sent an empty WRITE.
func (c *serverConn) establish() {
	c.conn.Vector.Post(reactor.Func(func() {
		if c.conn.Established(); c.conn.Caps.Software && !c.conn.Closing() {
			c.conn.Write(nil, rdma.Local{}, rdma.Remote{}, nil)
		}
	}))
}

// Received implements engine.Handler.
func (c *serverConn) Received(m engine.Message) {
	var err error
	switch p := c.path; {
	case !p.ready.Load() && c.index == 0 && !m.HasImmediate:
		err = p.start(c, m.Data)
	case !p.ready.Load():
		err = errEarly
	case !m.HasImmediate:
		err = errors.New("an RTRS request has no immediate data")
	case c.index == 0 && c.heardFrom(m.Immediate):
	case m.Immediate&^payloadMask != kindRequest:
		err = fmt.Errorf("unknown RTRS immediate %#x", m.Immediate)
	default:
		err = c.serve(&m)
	}
	if err != nil {
		c.conn.Close(err)
	}
}

func (c *serverConn) heardFrom(immediate uint32) bool {
	c.path.carried.Store(true)
	return c.heartbeat.heard(immediate)
}

func (c *serverConn) serve(m *engine.Message) error {
	p := c.path
	index, offset := int(m.Immediate>>p.offsetBits()), int(m.Immediate&(1<<p.offsetBits()-1))
	if index >= p.depth {
		return fmt.Errorf("a request names chunk %d of %d", index, p.depth)
	}
	chunk, r := p.chunk(index), &p.requests[index]
	// What has passed through is used where it is, if it is one whole request.
	arrived, skipped := m.Data, int(m.Address)-index*p.chunkSize()
	h, ok := decodeHeader(arrived, offset-skipped)
	passed := ok && skipped >= 0 && len(arrived) <= p.chunkSize()-skipped && (skipped == 0 || !h.write)
	if !passed {
		if len(arrived) > 0 {
			copy(p.memory.Bytes[m.Address:], arrived)
		}
		arrived, skipped = chunk.Bytes, 0
		h, ok = decodeHeader(arrived, offset)
	}
	if !ok {
		return fmt.Errorf("chunk %d has no valid header at offset %d", index, offset)
	}
	if !r.busy.CompareAndSwap(false, true) {
		return fmt.Errorf("a request names chunk %d, which is in use", index)
	}
	size := offset - h.messageSize
	r.conn, r.chunk, r.offset, r.header = c, index, offset, h
	r.Write, r.Data, r.Message = h.write, chunk.Slice(0, size), r.message[:copy(r.message[:], arrived[size-skipped:offset-skipped])]
	switch r.Transient = h.write && passed; {
	case r.Transient:
		r.Data = rdma.Local{Bytes: arrived[:size]}
	case h.write:
		c.admitting = r
	case size > int(h.sink.Length):
		r.Reply(unix.EINVAL, rdma.Local{})
		return nil
	}
	c.handler.Serve(r)
	c.admitted()
	return nil
}

// admitted erases the type of a write's header, once that write has its place in the order.
func (c *serverConn) admitted() {
	if r := c.admitting; r != nil {
		c.admitting, c.path.chunk(r.chunk).Bytes[r.offset] = nil, 0
	}
}

// Reply ends the request, on its connection's loop. Data, for a read that succeeded, is r.Data or a part
// of it, or as many lent bytes.
func (r *Request) Reply(errno unix.Errno, data rdma.Local) {
	c := r.conn
	if c.admitting == r {
		c.admitted()
	}
	if r.errno = errno; r.Write && r.twin() != nil {
		c.conn.Hold()
		r.heldSince = c.conn.Vector.Now()
		c.conn.Vector.StartTimer(&r.timer, twinInterval, (*heldReply)(r))
		return
	}
	r.send(data)
}

// send puts the data and the immediate in one WRITE. It never invalidates: the client then does so itself.
func (r *Request) send(data rdma.Local) {
	conn, sink, immediate := r.conn.conn, r.header.sink, encodeReply(r.chunk, r.errno)
	r.busy.Store(false)
	if !conn.Closing() {
		conn.WriteImmediate(nil, data, sink, immediate, nil)
	}
}

// twin returns another path on which the same write has arrived, but has not been admitted yet.
//
// Linux's client fails over without telling the server, to the same chunk of another path. If the retry were
// answered while the first attempt still sat in a busy vector's completion queue, that could land on top of
// a later write. Either may be the retry, so both run, and neither is answered until both are in order.
func (r *Request) twin() *serverPath {
	own := r.conn.path
	for _, p := range *own.session.paths.Load() {
		if p == own || !p.ready.Load() {
			continue
		}
		chunk := p.chunk(r.chunk).Bytes
		if h, ok := decodeHeader(chunk, r.offset); ok && h == r.header && bytes.HasPrefix(chunk[r.offset-h.messageSize:], r.Message) {
			return p
		}
	}
	return nil
}

type heldReply Request

func (h *heldReply) Run() {
	r := (*Request)(h)
	conn := r.conn.conn
	twin := r.twin()
	if twin == nil || conn.Closing() {
		r.send(rdma.Local{})
		conn.Unhold()
		return
	}
	if conn.Vector.Now()-r.heldSince > twinPatience {
		twin.end(errReplaced)
	}
	conn.Vector.StartTimer(&r.timer, twinInterval, h)
}

// Closed implements engine.Handler.
func (c *serverConn) Closed(error) {
	if c.index == 0 && c.conn.Caps.Software && c.path.ready.Load() && !c.path.carried.Load() {
		c.conn.Vector.Log().Warn("a client left before its first request", "peer", c.conn.Peer.Remote, "hint", ErrNoImmediate)
	}
	c.heartbeat.stop()
	c.handler.Closed()
	c.path.leave()
}
