package rpcclient

import (
	"context"
	"errors"
	"slices"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// credits is the most calls in flight that a connection asks for.
const credits = 128

var errChunk = errors.New("the server refused the call's RPC-over-RDMA header")

// form is how a call travels. Each takes at most one lease, so none waits for a buffer while it holds another.
type form uint8

const (
	allInline  form = iota
	sentData        // Out follows in the same SEND
	sentCall        // Message is too long to be posted inline, but fits a SEND
	readData        // Out is a Read chunk
	readCall        // Message is a position-zero Read chunk
	writeData       // In is a Write chunk
	writeReply      // the reply may come in a Reply chunk
)

type rdmaState struct {
	via   *rdmaTransport
	form  form
	sent  bool
	lease engine.Lease
	reply []byte
}

type rdmaTransport struct {
	Conn
	conn              *engine.Conn
	sizes             oncrpc.Terms
	granted, inFlight int
	waiting           fifo.Queue[*Call] // for a credit
	header            oncrpc.RDMAHeader
	encoded           oncrpc.Writer
}

// DialRDMA connects. The realm's pool must allow remote reads and writes. Closed is told on the loop when the
// connection has ended, even if it never began.
func DialRDMA(ctx context.Context, v *engine.Vector, route engine.Route, realm *engine.Realm, closed func(error)) (*Conn, error) {
	t := &rdmaTransport{granted: 1}
	t.transport, t.onClosed = t, closed
	own := oncrpc.Terms{Send: oncrpc.MaxInlineSize, Receive: oncrpc.MaxInlineSize}
	_, accepted, err := v.Dial(ctx, route, engine.Options{
		PrivateData: own.Marshal(), ReadsIn: credits,
		SendDepth: 2 * credits, ReceiveDepth: credits, ReceiveSize: own.Receive, PeerCannotRetry: true, Realm: realm,
		Attach: func(conn *engine.Conn) engine.Handler {
			t.conn, t.Endpoint = conn, &conn.Endpoint
			return t
		},
	})
	if err != nil {
		return nil, err
	}
	peer := oncrpc.ParseTerms(accepted.PrivateData)
	v.Call(func() {
		t.sizes = oncrpc.Terms{Send: min(own.Send, peer.Receive), Receive: min(own.Receive, peer.Send)}
	})
	return &t.Conn, nil
}

func (t *rdmaTransport) start(call *Call) {
	call.via, call.sent = t, false
	if t.waiting.Len() == 0 && t.inFlight < t.granted {
		t.launch(call)
	} else {
		t.waiting.Push(call)
	}
}

func (t *rdmaTransport) drain() {
	for t.waiting.Len() > 0 && t.inFlight < t.granted {
		t.launch(t.waiting.Pop())
	}
}

func (t *rdmaTransport) launch(call *Call) {
	t.inFlight++
	if memory, access := t.choose(call); call.form == allInline || t.conn.Lease(&call.lease, memory, access, (*leased)(call)) {
		t.send(call)
	}
}

// choose sets a call's form, and returns what it must lease.
func (t *rdmaTransport) choose(call *Call) ([]byte, rdma.Access) {
	head := oncrpc.PlainHeader + len(call.Message)
	switch {
	case len(call.Out) > 0 && len(call.Out)%4 == 0 && head+len(call.Out) <= t.sizes.Send:
		call.form = sentData
		return call.Out, 0
	case len(call.Out) > 0:
		call.form = readData
		return call.Out, rdma.RemoteRead
	case replyOverhead+len(call.In) > t.sizes.Receive:
		call.form = writeData
		return call.In, rdma.RemoteWrite
	case replyOverhead+call.MaxReply > t.sizes.Receive:
		call.form, call.reply = writeReply, slices.Grow(call.reply[:0], replyOverhead+call.MaxReply)[:replyOverhead+call.MaxReply]
		return call.reply, rdma.RemoteWrite
	case head > t.sizes.Send:
		call.form = readCall
		return call.Message, rdma.RemoteRead
	case head > rdma.MaxInline:
		call.form = sentCall
		return call.Message, 0
	}
	call.form = allInline
	return nil, 0
}

type leased Call

func (l *leased) Finished(err error) {
	if err == nil {
		l.via.send((*Call)(l))
	}
}

func (t *rdmaTransport) send(call *Call) {
	h, message, data := &t.header, call.Message, rdma.Local{}
	h.ClearChunks()
	h.XID, h.Credits, h.Kind = call.xid, credits, oncrpc.RDMAMessage
	switch remote := call.lease.Remote; call.form {
	case sentData:
		data = call.lease.Local
	case sentCall:
		message, data = nil, call.lease.Local
	case readData:
		h.Reads = append(h.Reads, oncrpc.ReadSegment{Position: uint32(len(message)), Remote: remote})
	case readCall:
		message, h.Kind, h.Reads = nil, oncrpc.RDMANoMessage, append(h.Reads, oncrpc.ReadSegment{Remote: remote})
	case writeData:
		h.Writes, h.WriteEnds = append(h.Writes, remote), append(h.WriteEnds, 1)
	case writeReply:
		h.Reply = append(h.Reply, remote)
	case allInline:
	}
	t.encoded, call.sent = t.encoded[:0], true
	h.Encode(&t.encoded)
	t.encoded = append(t.encoded, message...)
	t.conn.Send(t.encoded, data, nil)
}

func (t *rdmaTransport) Received(m engine.Message) {
	h, r := &t.header, oncrpc.Reader{Rest: m.Data}
	h.Decode(&r)
	call, reply, placed := *t.find(h.XID), r.Rest, -1
	written, long := oncrpc.ChunkLength(h.Writes), oncrpc.ChunkLength(h.Reply)
	var err error
	switch {
	case r.Bad || call == nil || !call.sent:
		t.Close(initiator.ProtocolError("a malformed reply, or one to no call"))
		return
	case h.Kind == oncrpc.RDMAError || h.Version != oncrpc.RDMAVersion:
		call.lease.Return(0)
		err = errChunk
	case h.Kind == oncrpc.RDMANoMessage && call.form == writeReply && long <= int64(len(call.reply)):
		call.lease.Return(int(long))
		reply = call.reply[:long]
	case h.Kind != oncrpc.RDMAMessage || written > int64(len(call.In)+oncrpc.Padding(len(call.In))):
		t.Close(initiator.ProtocolError("a reply in chunks that were not offered"))
		return
	case call.form == writeData:
		placed = int(written)
		call.lease.Return(min(placed, len(call.In)))
	default:
		call.lease.Return(0)
	}
	t.inFlight--
	t.granted = int(min(max(h.Credits, 1), credits))
	t.deliver(call, reply, placed, err)
	t.drain()
}

func (t *rdmaTransport) Closed(cause error) {
	for _, call := range t.pending {
		for ; call != nil; call = call.next {
			call.lease.Return(0)
		}
	}
	t.closed(cause)
}
