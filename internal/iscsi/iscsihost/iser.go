package iscsihost

import (
	"context"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi/scsihost"
)

// iserReceives leaves room for the target's pings and events.
const iserReceives = scsihost.Depth + 8

type iserSession struct {
	*session
	iscsi.ISER
}

func (s *session) dialISER(ctx context.Context, l scsihost.Login) error {
	_, _, err := l.Vector.Dial(ctx, l.Route, engine.Options{
		PrivateData: iscsi.ISERPrivateData, ReadsIn: scsihost.Depth,
		SendDepth: 2 * iserReceives, ReceiveDepth: iserReceives, ReceiveSize: iscsi.ISERMessageSize, Realm: l.Realm,
		Attach: func(conn *engine.Conn) engine.Handler {
			r := &iserSession{s, iscsi.ISER{Conn: conn}}
			s.Endpoint, s.RDMA, s.Transport, s.mover = &conn.Endpoint, conn, r, r
			return r
		},
	})
	return err
}

func (*iserSession) loggedIn() {}

// Send never mixes immediate data with a buffer, whose address targets would then read in different ways.
func (s *iserSession) Send(c *scsihost.Command) {
	var data rdma.Local
	var buffer iscsi.Buffer
	switch {
	case len(c.Data) == 0:
	case c.Immediate:
		data = c.Lease.Local
	default:
		buffer = iscsi.Buffer{Remote: c.Lease.Remote, Write: c.Outbound, Read: !c.Outbound}
	}
	s.RDMA.Send(s.Encode(s.command(c), len(data.Bytes), buffer), data, nil)
}

func (s *iserSession) Received(m engine.Message) {
	h, data, _, err := iscsi.ParseISER(m.Data)
	if err != nil {
		s.Violation("%w", err)
	} else if h.Opcode() != iscsi.OpResponse {
		s.receive(h, data)
	} else if c := s.InFlight(uint64(h.Get(iscsi.TaskTag))); c != nil {
		s.count(h, true)
		result, residual := outcome(h, data)
		s.Complete(c, result, residual)
		s.Pump()
	}
}
