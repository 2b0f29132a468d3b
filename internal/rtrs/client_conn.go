package rtrs

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const noChunk = -1

// Consumer is the user of a client's connection, and is called on its loop.
type Consumer interface {
	// Replied ends a request. Its data is free again.
	Replied(tag int, errno unix.Errno)
	// Resume says that a chunk is free, after Submit has found none.
	Resume()
}

// ClientConn is one connection of a path, and belongs to its loop.
type ClientConn struct {
	path      *ClientPath
	conn      *engine.Conn
	consumer  Consumer
	isControl bool
	heartbeat heartbeat
	calls     []*call // by chunk, made as they are needed

	awaiting bool // it has asked permits for a chunk
	grant    int  // that chunk, on its way to the loop
	spare    int  // that chunk, during Resume

	stranded []int // the chunks that were in flight; set before the connection is gone
}

// call is a request in a chunk.
type call struct {
	conn       *ClientConn
	chunk, tag int
	held, sent bool
	write      bool
	message    []byte
	size       int
	lease      engine.Lease
}

// SetConsumer comes before the first Submit.
func (c *ClientConn) SetConsumer(consumer Consumer) { c.consumer = consumer }

// Close ends the connection, and so its path.
func (c *ClientConn) Close(cause error) { c.conn.Close(cause) }

// Submit sends a user message, which is copied, with data to write or room for data to read. It returns
// false if there is no chunk now.
func (c *ClientConn) Submit(tag int, message, data []byte, write bool) bool {
	if c.conn.Closing() {
		return false
	}
	chunk, ok := c.spare, c.spare != noChunk
	if c.spare = noChunk; !ok {
		chunk, ok = c.path.permits.take()
	}
	if ok {
		c.start(chunk, tag, message, data, write)
	} else if !c.awaiting {
		c.awaiting = true
		c.path.permits.await(c)
	}
	return ok
}

func (c *ClientConn) granted(chunk int) {
	c.grant = chunk
	c.conn.Vector.Post((*grantee)(c))
}

type grantee ClientConn

func (g *grantee) Run() {
	c := (*ClientConn)(g)
	c.awaiting, c.spare = false, c.grant
	if !c.conn.Closing() {
		c.consumer.Resume()
	}
	if unused := c.spare; unused != noChunk {
		c.spare = noChunk
		c.path.permits.put(unused)
	}
}

func (c *ClientConn) start(chunk, tag int, message, data []byte, write bool) {
	for len(c.calls) <= chunk {
		c.calls = append(c.calls, nil)
	}
	if c.calls[chunk] == nil {
		c.calls[chunk] = &call{conn: c, chunk: chunk}
	}
	k := c.calls[chunk]
	k.tag, k.held, k.write, k.size, k.message = tag, true, write, len(data), append(k.message[:0], message...)
	access := rdma.RemoteWrite
	if write {
		access = 0
	}
	if len(data) == 0 || c.conn.Lease(&k.lease, data, access, k) {
		k.Finished(nil)
	}
}

// Finished sends the request, once its data has been leased.
func (k *call) Finished(err error) {
	if err != nil {
		return // the connection has ended
	}
	conn, p := k.conn.conn, k.conn.path
	h, to := header{write: k.write, messageSize: len(k.message)}, p.chunks[k.chunk]
	var data rdma.Local
	switch {
	case k.size == 0:
	case k.write:
		data = k.lease.Local
	default:
		h.sink = k.lease.Remote
		to.Address += uint64(k.size)
	}
	k.sent, k.message = true, h.append(k.message)
	conn.WriteImmediate(k.message, data, to, uint32(k.chunk<<p.offsetBits()|(k.size+h.messageSize)), nil)
}

// Received implements engine.Handler.
func (c *ClientConn) Received(m engine.Message) {
	switch kind := m.Immediate &^ payloadMask; {
	case c.isControl && !m.HasImmediate:
		if err := c.path.informed(m.Data); err != nil {
			c.conn.Close(err)
		}
	case c.isControl && c.heartbeat.heard(m.Immediate):
		if m.Immediate == kindHeartbeat|heartbeatNews {
			select {
			case c.path.News <- struct{}{}:
			default:
			}
		}
	case m.HasImmediate && (kind == kindReply || kind == kindReplyInvalidated):
		c.replied(m)
	default:
		c.conn.Close(initiator.ProtocolError("an RTRS message with the immediate %#x", m.Immediate))
	}
}

func (c *ClientConn) replied(m engine.Message) {
	p := c.path
	chunk, errno := decodeReply(m.Immediate)
	if chunk >= len(c.calls) || c.calls[chunk] == nil || !c.calls[chunk].sent {
		c.conn.Close(initiator.ProtocolError("a reply for chunk %d, which is not in flight", chunk))
		return
	}
	if p.flags&flagNewKeys != 0 {
		key, ok := decodeNewKey(m.Data, chunk)
		if !ok {
			c.conn.Close(initiator.ProtocolError("a reply without the new key of chunk %d", chunk))
			return
		}
		p.chunks[chunk].Key = key
	}
	k := c.calls[chunk]
	if errno != 0 {
		k.size = 0
	}
	k.lease.Return(k.size)
	if k.held, k.sent = false, false; !c.isControl {
		p.permits.put(chunk)
	}
	c.consumer.Replied(k.tag, errno)
}

// Closed implements engine.Handler.
func (c *ClientConn) Closed(cause error) {
	c.heartbeat.stop()
	for _, k := range c.calls {
		if k != nil && k.held {
			k.lease.Return(0)
			c.stranded = append(c.stranded, k.chunk)
		}
	}
	c.path.fail(cause)
}
