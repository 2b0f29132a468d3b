package rpcserver

import (
	"encoding/binary"
	"fmt"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

const (
	// maxUnanswered is the number of calls at which a connection stops reading.
	maxUnanswered = 256
	// maxInPlace is the longest record that is parsed where it arrived. Longer ones are read into a buffer.
	maxInPlace = 20 << 10
)

var errTooLong = fmt.Errorf("an RPC call exceeds the limit of %d bytes", maxMessage)

type tcpConnection struct {
	connection
	conn       *engine.TCPConn
	unanswered int

	arriving *Call // its record is partly in its input buffer
	arrived  int
	last     bool // the fragment that is being placed ends the record
	claiming bool
}

// ServeTCP returns the handler of a connection that carries record-marked calls.
func ServeTCP(conn *engine.TCPConn, service Service) engine.TCPHandler {
	t := &tcpConnection{conn: conn}
	t.connection = connection{endpoint: &conn.Endpoint, transport: t, service: service}
	return t
}

func (t *tcpConnection) Receive(p []byte) int {
	if len(p) < 4 {
		return 0
	}
	if t.claiming || t.arriving == nil && t.unanswered >= maxUnanswered {
		t.conn.Stream.Pause()
		return 0
	}
	mark := binary.BigEndian.Uint32(p)
	length, last := int(mark&^oncrpc.LastFragment), mark&oncrpc.LastFragment != 0
	switch {
	case length > maxMessage-t.arrived:
		t.conn.Close(errTooLong)
		return 0
	case t.arriving != nil:
	case last && length <= maxInPlace:
		if len(p) < 4+length {
			return 0
		}
		t.unanswered++
		t.newCall().dispatch(p[4 : 4+length])
		return 4 + length
	case !t.begin(length, last):
		t.conn.Stream.Pause()
		return 0
	}
	t.last, t.arrived = last, t.arrived+length
	if length > 0 {
		t.conn.Stream.Expect(t.arriving.input.Bytes[t.arrived-length : t.arrived])
	} else {
		t.Placed()
	}
	return 4
}

// begin claims the buffer for a record, and reports whether it is there now.
func (t *tcpConnection) begin(length int, last bool) bool {
	if !last {
		length = maxMessage
	}
	t.arriving = t.newCall()
	t.claiming = !t.conn.Share.Claim(&t.arriving.input, length, t)
	return !t.claiming
}

// Finished ends the wait for a record's buffer. If it failed, Closed follows.
func (t *tcpConnection) Finished(err error) {
	if err == nil {
		t.claiming = false
		t.conn.Stream.Resume()
	}
}

func (t *tcpConnection) Placed() {
	if t.last {
		call, length := t.arriving, t.arrived
		t.arriving, t.arrived = nil, 0
		t.unanswered++
		call.dispatch(call.input.Bytes[:length])
	}
}

func (*tcpConnection) headroom(*Call) int { return 0 }

func (t *tcpConnection) send(c *Call) {
	stream := t.conn.Stream
	if t.unanswered--; t.unanswered == maxUnanswered-1 {
		stream.Resume()
	}
	head := stream.Append(4 + len(c.Results))
	binary.BigEndian.PutUint32(head, oncrpc.LastFragment|uint32(len(c.Results)+c.payload+oncrpc.Padding(c.payload)))
	copy(head[4:], c.Results)
	if c.payload > 0 {
		t.conn.Queue(c.padded())
	}
	if c.payload == 0 || c.lent != nil {
		c.release()
	} else {
		stream.Notify((*releaser)(c))
	}
}

func (t *tcpConnection) Closed(error) {
	if t.closed = true; t.arriving != nil {
		t.arriving.release()
	}
	t.service.Closed()
}
