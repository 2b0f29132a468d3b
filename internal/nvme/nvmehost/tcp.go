package nvmehost

import (
	"context"
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetcp"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// adminInCapsule is what every NVMe/TCP controller takes in an admin or fabrics capsule.
const adminInCapsule = 8 << 10

var errDataDigest = errors.New("NVMe/TCP: a data digest mismatch")

type tcpQueue struct {
	*queue
	nvmetcp.Wire
	wanted   uint8 // digests
	maxData  int
	greeted  chan struct{}
	arriving *slot
	implied  bool // the arriving data stands for its completion
}

func (c *controller) dialTCP(ctx context.Context, v *engine.Vector, q *queue) error {
	t := &tcpQueue{queue: q, wanted: c.digests, greeted: make(chan struct{})}
	q.inCapsule = adminInCapsule
	_, err := v.DialTCP(ctx, c.route, func(conn *engine.TCPConn) engine.TCPHandler {
		q.endpoint, q.transport = &conn.Endpoint, t
		t.Init(conn, t, 0)
		t.Greet(nvmetcp.Hello{Digests: t.wanted})
		return t
	})
	if err != nil {
		return err
	}
	if _, err := q.endpoint.Await(ctx, t.greeted); err != nil {
		return fmt.Errorf("no NVMe/TCP handshake: %w", err)
	}
	return nil
}

func (q *tcpQueue) Greeted(hello nvmetcp.Hello) nvmetcp.Fault {
	if hello.Digests != q.wanted || hello.Limit < 4096 {
		return nvmetcp.FaultUnsupported
	}
	q.Digests, q.maxData = hello.Digests, int(hello.Limit&^3)
	close(q.greeted)
	return 0
}

func (*tcpQueue) prepare(*slot) bool { return true }

func (q *tcpQueue) send(s *slot) {
	sgl, data := nvme.SGL{Type: nvme.SGLTransport, Length: uint32(len(s.data))}, rdma.Local{}
	if len(s.data) > 0 && len(s.data) <= q.inCapsule && s.command.SendsData() {
		sgl.Type, data.Bytes = nvme.SGLInCapsule, s.data
	}
	s.command.SetSGL(sgl)
	q.Send(nvmetcp.CapsuleCmd, 0, s.command[:], data)
	s.moved, s.sentAt = len(data.Bytes), q.Conn.Stream.Queued()
}

func (q *tcpQueue) finish(s *slot, succeeded bool) bool {
	return s.sentAt <= q.Conn.Stream.Sent() && (!succeeded || s.moved == len(s.data))
}

func (q *tcpQueue) Message(kind uint8, header, _ []byte, _ bool) nvmetcp.Fault {
	if kind == nvmetcp.CapsuleResp {
		q.completed(nvme.DecodeCompletion(header))
		return 0
	}
	t := nvmetcp.DecodeTransfer(header)
	_, data, fault := q.advance(t, true)
	for len(data) > 0 {
		part, flags := data[:min(len(data), q.maxData)], uint8(0)
		if data = data[len(part):]; len(data) == 0 {
			flags = nvmetcp.FlagLast
		}
		t.Length = uint32(len(part))
		q.SendTransfer(nvmetcp.H2CData, flags, t, rdma.Local{Bytes: part})
		t.Offset += t.Length
		q.slots[t.Command].sentAt = q.Conn.Stream.Queued()
	}
	return fault
}

// advance returns the part of a command's data that a transfer names, which must be the next.
func (q *tcpQueue) advance(t nvmetcp.Transfer, toServer bool) (*slot, []byte, nvmetcp.Fault) {
	s := q.inFlight(t.Command)
	switch {
	case s == nil || s.command.SendsData() != toServer:
		return nil, nil, nvmetcp.FaultField
	case int(t.Offset) != s.moved || t.Length == 0 || int(t.Length) > len(s.data)-s.moved:
		return nil, nil, nvmetcp.FaultRange
	}
	s.moved += int(t.Length)
	return s, s.data[t.Offset:s.moved], 0
}

func (q *tcpQueue) Destination(t nvmetcp.Transfer, flags uint8) (data []byte, fault nvmetcp.Fault) {
	q.arriving, data, fault = q.advance(t, false)
	q.implied = flags&nvmetcp.FlagSuccess != 0
	return data, fault
}

func (q *tcpQueue) Arrived(intact bool) nvmetcp.Fault {
	if !intact {
		q.Conn.Close(errDataDigest) // the command is sent again after the reconnect
	} else if q.implied {
		q.completed(nvme.Completion{ID: q.arriving.command.ID()})
	}
	return 0
}
