package iscsihost

import (
	"context"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi/scsihost"
)

type tcpSession struct {
	*session
	wire     iscsi.TCP
	arriving *scsihost.Command
}

func (s *session) dialTCP(ctx context.Context, l scsihost.Login) error {
	_, err := l.Vector.DialTCP(ctx, l.Route, func(conn *engine.TCPConn) engine.TCPHandler {
		t := &tcpSession{session: s}
		t.wire.Init(conn, t)
		s.Endpoint, s.Transport, s.mover = &conn.Endpoint, t, t
		return t
	})
	return err
}

func (s *tcpSession) Receive(p []byte) int                  { return s.wire.Receive(p) }
func (s *tcpSession) Placed()                               { s.wire.Placed() }
func (s *tcpSession) SendCopy(h *iscsi.Header, data []byte) { s.wire.SendCopy(h, data) }

func (s *tcpSession) loggedIn() {
	s.wire.HeaderDigest, s.wire.DataDigest = s.params.HeaderDigest, s.params.DataDigest
}

func (s *tcpSession) Send(c *scsihost.Command) {
	if c.Moved = 0; c.Outbound {
		c.Moved = min(len(c.Data), s.MaxImmediate)
	}
	s.wire.Send(s.command(c), rdma.Local{Bytes: c.Data[:c.Moved]})
	if c.SentAt = 0; c.Outbound {
		c.SentAt = s.wire.Conn.Stream.Queued()
	}
}

func (s *tcpSession) PDU(h *iscsi.Header, data []byte) {
	if h.Opcode() != iscsi.OpResponse && h.Opcode() != iscsi.OpR2T {
		s.receive(h, data)
		return
	}
	c := s.InFlight(uint64(h.Get(iscsi.TaskTag)))
	if c == nil {
		return
	}
	if s.count(h, h.Opcode() == iscsi.OpResponse); h.Opcode() == iscsi.OpR2T {
		s.sendBurst(c, h)
	} else {
		s.complete(c, h, data)
	}
	s.Pump()
}

// complete believes no status that would leave the caller's slice in use, or a part of it unfilled.
func (s *tcpSession) complete(c *scsihost.Command, h *iscsi.Header, data []byte) {
	result, residual := outcome(h, data)
	if c.SentAt > s.wire.Conn.Stream.Sent() {
		s.Violation("a status before all of the command's data")
		return
	}
	if missing := int64(len(c.Data) - c.Moved); missing > 0 {
		residual = max(residual, missing)
	}
	s.Complete(c, result, residual)
}

func (s *tcpSession) sendBurst(c *scsihost.Command, r2t *iscsi.Header) {
	if !c.Outbound || int(r2t.Get(iscsi.Offset)) != c.Moved || r2t.Get(iscsi.Desired) == 0 || int(r2t.Get(iscsi.Desired)) > len(c.Data)-c.Moved {
		s.Violation("an R2T is out of order or out of range")
		return
	}
	for end, sequence := c.Moved+int(r2t.Get(iscsi.Desired)), uint32(0); c.Moved < end; sequence++ {
		part, h := c.Data[c.Moved:min(end, c.Moved+s.params.PeerSegment)], s.begin(iscsi.OpDataOut, 0, uint32(c.Tag))
		h.SetLUN(r2t.LUN())
		h.Set(iscsi.CmdSN, 0)
		h.Set(iscsi.TransferTag, r2t.Get(iscsi.TransferTag))
		h.Set(iscsi.DataSN, sequence)
		h.Set(iscsi.Offset, uint32(c.Moved))
		if c.Moved += len(part); c.Moved == end {
			h[1] = iscsi.FlagFinal
		}
		s.wire.Send(h, rdma.Local{Bytes: part})
	}
	c.SentAt = s.wire.Conn.Stream.Queued()
}

func (s *tcpSession) Destination(h *iscsi.Header) ([]byte, bool) {
	c := s.InFlight(uint64(h.Get(iscsi.TaskTag)))
	if c == nil {
		return nil, false
	}
	if h.Opcode() != iscsi.OpDataIn || c.Outbound || int(h.Get(iscsi.Offset)) != c.Moved || h.DataLength() > len(c.Data)-c.Moved {
		s.Violation("a Data-In is out of order or out of range")
		return nil, false
	}
	s.arriving = c
	return c.Data[c.Moved:][:h.DataLength()], true
}

func (s *tcpSession) Arrived(h *iscsi.Header) {
	s.arriving.Moved += h.DataLength()
	if s.count(h, h.Has(iscsi.FlagStatus)); h.Has(iscsi.FlagStatus) {
		s.complete(s.arriving, h, nil)
	}
	s.Pump()
}
