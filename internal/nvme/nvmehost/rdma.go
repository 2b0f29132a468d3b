package nvmehost

import (
	"context"
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
)

type rdmaQueue struct {
	*queue
	conn *engine.Conn
}

func (c *controller) dialRDMA(ctx context.Context, v *engine.Vector, q *queue, id uint16) error {
	request := nvme.RDMARequest{Queue: id, ReceiveSize: uint16(q.size), SendSize: uint16(q.size - 1), Controller: c.id}
	_, _, err := v.Dial(ctx, c.route, engine.Options{
		PrivateData: nvme.Marshal(request), ReadsIn: q.size,
		SendDepth: 2 * q.size, ReceiveDepth: q.size, ReceiveSize: nvme.CompletionSize, Realm: c.realm,
		Attach: func(conn *engine.Conn) engine.Handler {
			r := &rdmaQueue{q, conn}
			q.endpoint, q.transport = &conn.Endpoint, r
			return r
		},
	})
	var reject nvme.RDMAReject
	if refusal, ok := errors.AsType[*rdma.RejectedError](err); ok && nvme.Unmarshal(refusal.PrivateData, &reject) == nil && reject.Status != 0 {
		return fmt.Errorf("%w with NVMe/RDMA status %d", err, reject.Status)
	}
	return err
}

// accessFor returns what the server may do to a command's data: nothing, if that travels in the capsule.
func (q *rdmaQueue) accessFor(s *slot) rdma.Access {
	switch {
	case !s.command.SendsData():
		return rdma.RemoteWrite
	case len(s.data) > q.inCapsule:
		return rdma.RemoteRead
	}
	return 0
}

func (q *rdmaQueue) prepare(s *slot) bool {
	return len(s.data) == 0 || q.conn.Lease(&s.lease, s.data, q.accessFor(s), (*leased)(s))
}

type leased slot

func (l *leased) Finished(err error) {
	if err == nil {
		(*slot)(l).prepared()
	}
}

func (q *rdmaQueue) send(s *slot) {
	sgl, data := nvme.SGL{Type: nvme.SGLKeyed, Length: uint32(len(s.data))}, rdma.Local{}
	switch {
	case len(s.data) == 0:
	case q.accessFor(s) == 0:
		sgl.Type, data = nvme.SGLInCapsule, s.lease.Local
	default:
		sgl.Address, sgl.Key = s.lease.Remote.Address, s.lease.Remote.Key
	}
	s.command.SetSGL(sgl)
	q.conn.Send(s.command[:], data, nil)
}

func (*rdmaQueue) finish(s *slot, succeeded bool) bool {
	if succeeded {
		s.lease.Return(len(s.data))
	} else {
		s.lease.Return(0)
	}
	return true
}

func (q *rdmaQueue) Received(m engine.Message) {
	if len(m.Data) < nvme.CompletionSize {
		q.conn.Close(initiator.ProtocolError("a completion of %d bytes", len(m.Data)))
		return
	}
	q.completed(nvme.DecodeCompletion(m.Data))
}
