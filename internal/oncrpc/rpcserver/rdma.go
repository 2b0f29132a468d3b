package rpcserver

import (
	"errors"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const (
	// credits is how many calls an RDMA client may have unanswered.
	credits = 128
	// usualInline is Linux's size, and the least that a receive holds.
	usualInline = 4 << 10
)

var (
	errCredits = errors.New("the client exceeded its RPC-over-RDMA credits")
	errNoReads = errors.New("the client accepts no RDMA READ")
)

type rdmaConnection struct {
	connection
	conn        *engine.Conn
	maxSend     int
	invalidates bool
	unanswered  int
	header      oncrpc.Writer
	scatter     []rdma.Remote
}

// ServeRDMA accepts a connection, whose service is made on its loop.
func ServeRDMA(in *engine.Incoming, newService func(*engine.Endpoint) Service) {
	if in.Offer.ReadsIn == 0 {
		in.Reject(nil, errNoReads)
		return
	}
	const most = oncrpc.MaxInlineSize
	peer := oncrpc.ParseTerms(in.Offer.PrivateData)
	own := oncrpc.Terms{Send: min(most, peer.Receive), Receive: min(most, max(peer.Send, usualInline)), Invalidation: peer.Invalidation}
	options := engine.Options{
		PrivateData: own.Marshal(), ReadsOut: in.Offer.ReadsIn,
		SendDepth: 4 * credits, ReceiveDepth: credits, ReceiveSize: own.Receive, PeerCannotRetry: true,
		Attach: func(conn *engine.Conn) engine.Handler {
			r := &rdmaConnection{conn: conn, maxSend: own.Send, invalidates: own.Invalidation}
			r.connection = connection{endpoint: &conn.Endpoint, transport: r, service: newService(&conn.Endpoint)}
			return r
		},
	}
	_, _ = in.Accept(options, nil) // the engine logs a failure
}

func (r *rdmaConnection) Closed(error) {
	r.closed = true
	r.service.Closed()
}

func (r *rdmaConnection) Received(m engine.Message) {
	if len(m.Data) < 16 {
		r.conn.Close(oncrpc.ErrMalformed)
		return
	}
	if r.unanswered++; r.unanswered > credits {
		r.conn.Close(errCredits)
		return
	}
	c, in := r.newCall(), oncrpc.Reader{Rest: m.Data}
	h := &c.chunks
	h.Decode(&in)
	if h.Kind == oncrpc.RDMANoMessage {
		in.Rest = nil
	}
	switch size := assembledSize(h.Reads, len(in.Rest)); {
	case h.Version != oncrpc.RDMAVersion:
		r.refuse(c, oncrpc.ErrorVersion, oncrpc.RDMAVersion, oncrpc.RDMAVersion)
	case in.Bad || h.Kind > oncrpc.RDMANoMessage || size <= 0:
		r.refuse(c, oncrpc.ErrorChunk)
	case len(h.Reads) == 0:
		c.dispatch(in.Rest)
	default:
		c.kept = append(c.kept[:0], in.Rest...)
		if r.conn.Share.Claim(&c.input, size, (*fetcher)(c)) {
			r.fetch(c)
		}
	}
}

// refuse sends an RDMAError.
func (r *rdmaConnection) refuse(c *Call, body ...uint32) {
	r.unanswered--
	r.header = r.header[:0]
	r.header.Uint32(c.chunks.XID, c.chunks.Version, credits, oncrpc.RDMAError)
	r.header.Uint32(body...)
	r.conn.Send(r.header, rdma.Local{}, nil)
	c.release()
}

// assembledSize returns the length of a call with its Read chunks in place and padded, or 0 if they do not
// fit together or exceed the limit.
func assembledSize(reads []oncrpc.ReadSegment, inline int) int {
	at := 0
	for i, s := range reads {
		if i == 0 || s.Position != reads[i-1].Position {
			at += oncrpc.Padding(at)
			gap := int64(s.Position) - int64(at)
			if s.Position%4 != 0 || gap < 0 || gap > int64(inline) {
				return 0
			}
			at, inline = at+int(gap), inline-int(gap)
		}
		if int64(s.Length) > int64(maxMessage-at-inline) {
			return 0
		}
		at += int(s.Length)
	}
	return at + oncrpc.Padding(at) + inline
}

// fetch puts the inline part and the Read chunks together in the call's input buffer.
func (r *rdmaConnection) fetch(c *Call) {
	inline, at := c.kept, 0
	var pending rdma.Local // the chunk before, held back so that the last one can carry the completion
	for reads := c.chunks.Reads; len(reads) > 0; {
		position := int(reads[0].Position)
		inline = inline[copy(c.input.Bytes[at:position], inline):]
		for at = position; len(reads) > 0 && int(reads[0].Position) == position; reads = reads[1:] {
			if length := int(reads[0].Length); length > 0 {
				if pending.Bytes != nil {
					r.conn.Fetch(pending, r.scatter, nil)
				}
				pending, r.scatter = c.input.Slice(at, at+length), append(r.scatter[:0], reads[0].Remote)
				at += length
			}
		}
		clear(c.input.Bytes[at : at+oncrpc.Padding(at)])
		at += oncrpc.Padding(at)
	}
	copy(c.input.Bytes[at:], inline)
	if pending.Bytes == nil {
		c.dispatch(c.input.Bytes)
	} else {
		r.conn.Fetch(pending, r.scatter, (*fetched)(c))
	}
}

type (
	fetcher Call // waits for its input buffer
	fetched Call // waits for its Read chunks
	spiller Call // waits for a buffer for a long reply
)

func (f *fetcher) Finished(err error) {
	if c := (*Call)(f); err != nil {
		c.release()
	} else {
		c.conn.transport.(*rdmaConnection).fetch(c)
	}
}

func (f *fetched) Finished(err error) {
	if c := (*Call)(f); err != nil || c.conn.closed {
		c.release()
	} else {
		c.dispatch(c.input.Bytes)
	}
}

func (s *spiller) Finished(err error) {
	if c := (*Call)(s); err != nil {
		c.release()
	} else {
		c.conn.transport.send(c)
	}
}

// replyHeaderSize is the length of a reply's transport header that returns the Write list, and perhaps the
// Reply chunk.
func replyHeaderSize(h *oncrpc.RDMAHeader, withReply bool) int {
	size := oncrpc.PlainHeader + 8*len(h.WriteEnds) + 16*len(h.Writes)
	if withReply {
		size += 4 + 16*len(h.Reply)
	}
	return size
}

// headroom is for the headers of a reply, if they may be too long to be posted inline.
func (*rdmaConnection) headroom(c *Call) int {
	if size := replyHeaderSize(&c.chunks, true) + MaxPrefix; size > rdma.MaxInline {
		return size
	}
	return 0
}

func (r *rdmaConnection) send(c *Call) {
	h := &c.chunks
	if front := oncrpc.PlainHeader + len(c.Results); h.IsPlain() && front <= rdma.MaxInline && front+c.payload+oncrpc.Padding(c.payload) <= r.maxSend {
		r.sendPlain(c)
		return
	}
	var placed, tail rdma.Local // the payload goes to a Write chunk, or ends the message
	if c.payload > 0 && c.direct && len(h.FirstWrite()) > 0 {
		placed = c.padded().Slice(0, c.payload)
	} else if c.payload > 0 {
		tail = c.padded()
	}
	length := len(c.Results) + len(tail.Bytes)
	long := replyHeaderSize(h, false)+length > r.maxSend
	headerSize := replyHeaderSize(h, long)
	if oncrpc.ChunkLength(h.FirstWrite()) < int64(len(placed.Bytes)) || length > maxMessage ||
		long && (oncrpc.ChunkLength(h.Reply) < int64(length) || headerSize > r.maxSend) {
		r.refuse(c, oncrpc.ErrorChunk)
		return
	}
	front := headerSize + len(c.Results)
	spill := front > rdma.MaxInline
	if spill && front > c.room { // so there is no payload, whose headroom would do
		c.output.Release()
		if c.room = front; !r.conn.Share.Claim(&c.output, front, (*spiller)(c)) {
			return
		}
	}

	r.unanswered--
	var spent uint32
	if r.invalidates {
		spent = h.SoleKey()
	}
	trim(h.Writes, len(placed.Bytes))
	h.Reads, h.Credits, h.Kind = h.Reads[:0], credits, oncrpc.RDMAMessage
	if long {
		h.Kind = oncrpc.RDMANoMessage
		trim(h.Reply, length)
	} else {
		h.Reply = h.Reply[:0]
	}
	r.header = r.header[:0]
	h.Encode(&r.header)
	r.header = append(r.header, c.Results...)
	r.conn.Push(placed, h.Writes)

	// What is left to send is inline followed by tail.
	inline := []byte(r.header)
	if spill {
		copy(c.output.Bytes[c.room-front:], inline)
		inline, tail = nil, c.output.Slice(c.room-front, c.room+len(tail.Bytes))
	}
	switch {
	case long && spill:
		r.conn.Push(tail.Slice(headerSize, len(tail.Bytes)), h.Reply)
		tail = tail.Slice(0, headerSize)
	case long:
		r.write(inline[headerSize:], tail, h.Reply)
		inline, tail = inline[:headerSize], rdma.Local{}
	}
	r.post(c, inline, tail, spent)
}

// sendPlain is send for the most common reply, which fits one message and answers a call without chunks.
func (r *rdmaConnection) sendPlain(c *Call) {
	r.unanswered--
	r.header = r.header[:0]
	inline := r.header.Extend(oncrpc.PlainHeader + len(c.Results))
	oncrpc.EncodePlain(inline, c.chunks.XID, credits)
	copy(inline[oncrpc.PlainHeader:], c.Results)
	if c.payload > 0 {
		r.post(c, inline, c.padded(), 0)
	} else {
		r.post(c, inline, rdma.Local{}, 0)
	}
}

// post sends a reply's last message, and releases the call once its buffer is free.
func (r *rdmaConnection) post(c *Call, inline []byte, tail rdma.Local, spent uint32) {
	if c.output.Bytes != nil {
		r.conn.SendInvalidate(inline, tail, spent, (*releaser)(c))
		return
	}
	r.conn.SendInvalidate(inline, tail, spent, nil)
	c.release()
}

// write is Conn.Push for inline followed by data, to a chunk that is trimmed to their length.
func (r *rdmaConnection) write(inline []byte, data rdma.Local, chunk []rdma.Remote) {
	for _, s := range chunk {
		fromInline := min(int(s.Length), len(inline))
		if fromData := int(s.Length) - fromInline; s.Length > 0 {
			r.conn.Write(inline[:fromInline], data.Slice(0, fromData), s, nil)
			inline, data = inline[fromInline:], data.Slice(fromData, len(data.Bytes))
		}
	}
}

// trim sets the segments' lengths to what n bytes use of them.
func trim(segments []rdma.Remote, n int) {
	for i := range segments {
		segments[i].Length = min(segments[i].Length, uint32(n))
		n -= int(segments[i].Length)
	}
}
