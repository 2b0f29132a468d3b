package rpcclient

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

const (
	// maxInPlace is the longest reply that is parsed where it arrived.
	maxInPlace = 20 << 10
	// dataWithin is how much of a longer reply is searched for the start of its data.
	dataWithin = 160
	maxRecord  = engine.MaxBuffer + 4096
)

type tcpTransport struct {
	Conn
	conn *engine.TCPConn

	record   []byte // a reply that is being put together, or only its head if its data goes to direct
	last     bool
	direct   *Call
	length   int // of direct's data
	trailing int // bytes to skip after that
}

// DialTCP connects. Closed is told on the loop when the connection has ended.
func DialTCP(ctx context.Context, v *engine.Vector, route engine.Route, closed func(error)) (*Conn, error) {
	t := new(tcpTransport)
	t.transport, t.onClosed = t, closed
	_, err := v.DialTCP(ctx, route, func(conn *engine.TCPConn) engine.TCPHandler {
		t.conn, t.Endpoint = conn, &conn.Endpoint
		return t
	})
	return &t.Conn, err
}

func (t *tcpTransport) start(call *Call) {
	stream, padding := t.conn.Stream, oncrpc.Padding(len(call.Out))
	head := stream.Append(4 + len(call.Message))
	binary.BigEndian.PutUint32(head, oncrpc.LastFragment|uint32(len(call.Message)+len(call.Out)+padding))
	copy(head[4:], call.Message)
	if stream.Refer(call.Out); padding > 0 {
		clear(stream.Append(padding))
	}
	call.sentAt = stream.Queued()
}

func (t *tcpTransport) Closed(cause error) { t.closed(cause) }

func (t *tcpTransport) Receive(p []byte) int {
	if t.trailing > 0 {
		n := min(t.trailing, len(p))
		t.trailing -= n
		return n
	}
	if len(p) < 4 {
		return 0
	}
	mark := binary.BigEndian.Uint32(p)
	length, last := int(mark&^oncrpc.LastFragment), mark&oncrpc.LastFragment != 0
	switch whole := last && len(t.record) == 0; {
	case length > maxRecord-len(t.record):
		t.Close(initiator.ProtocolError("a reply of over 1 MiB"))
		return 0
	case whole && length <= len(p)-4:
		t.replied(p[4:4+length], -1)
		return 4 + length
	case whole && (length <= maxInPlace || len(p) < 4+dataWithin):
		return 0
	case whole:
		if used := t.placeData(p[4:], length); used > 0 {
			return 4 + used
		}
	}
	have := len(t.record)
	if t.last, t.record = last, slices.Grow(t.record, length)[:have+length]; length > 0 {
		t.conn.Stream.Expect(t.record[have:])
	} else {
		t.Placed()
	}
	return 4
}

// placeData sends a long reply's data straight to its call, and returns the bytes before that, or 0.
func (t *tcpTransport) placeData(beginning []byte, total int) int {
	call := *t.find(binary.BigEndian.Uint32(beginning))
	if call == nil {
		return 0
	}
	at, length, found := t.locateData(call, beginning)
	if !found || length == 0 || length > total-at {
		return 0
	}
	t.record, t.direct, t.length, t.trailing = append(t.record, beginning[:at]...), call, length, total-at-length
	t.conn.Stream.Expect(call.In[:length])
	return at
}

func (t *tcpTransport) Placed() {
	placed := -1
	if t.direct != nil {
		placed, t.direct = t.length, nil
	} else if !t.last {
		return
	}
	t.replied(t.record, placed)
	t.record = t.record[:0]
}

func (t *tcpTransport) replied(reply []byte, placed int) {
	var call *Call
	if len(reply) >= 4 {
		call = *t.find(binary.BigEndian.Uint32(reply))
	}
	if call == nil || call.sentAt > t.conn.Stream.Sent() {
		t.Close(initiator.ProtocolError("a reply to no call"))
	} else {
		t.deliver(call, reply, placed, nil)
	}
}
