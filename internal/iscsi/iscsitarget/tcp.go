package iscsitarget

import (
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi/scsitarget"
	"github.com/millrace-storage/millrace/internal/target"
)

const tcpWindow = 256

type tcpSession struct {
	session
	iscsi.TCP
	awaiting map[uint32]*scsitarget.Task // by transfer tag: those whose R2T is open
	lastTag  uint32
}

func (s *server) acceptTCP(conn *engine.TCPConn) engine.TCPHandler {
	t := &tcpSession{awaiting: map[uint32]*scsitarget.Task{}}
	t.init(s, &conn.Endpoint, t, "iscsi", tcpWindow)
	t.Init(conn, t)
	return t
}

func (s *tcpSession) loggedIn() {
	s.HeaderDigest, s.DataDigest = s.params.HeaderDigest, s.params.DataDigest
}

func (s *tcpSession) PDU(h *iscsi.Header, data []byte) { s.receive(h, data, nil) }

// Fetch asks for the next burst. Transfer tags are not reused soon, so that an aborted task's data finds nothing.
func (s *tcpSession) Fetch(t *scsitarget.Task) {
	for s.lastTag++; s.lastTag == iscsi.NoTag || s.awaiting[s.lastTag] != nil; {
		s.lastTag++
	}
	x := &t.Transfer
	s.awaiting[s.lastTag] = t
	x.Tag, x.NextSN, x.BurstEnd = s.lastTag, 0, min(len(t.Data.Bytes), t.Received+s.params.MaxBurst)
	h := s.begin(iscsi.OpR2T, iscsi.FlagFinal, uint32(t.Tag))
	h.SetLUN(uint64(t.LUN))
	h.Set(iscsi.TransferTag, x.Tag)
	h.Set(iscsi.DataSN, x.Bursts)
	h.Set(iscsi.Offset, uint32(t.Received))
	h.Set(iscsi.Desired, uint32(x.BurstEnd-t.Received))
	x.Bursts++
	s.SendCopy(h, nil)
}

func (s *tcpSession) Cancel(t *scsitarget.Task) {
	delete(s.awaiting, t.Transfer.Tag)
	t.Fetched(target.ErrAborted)
}

func (s *tcpSession) Destination(h *iscsi.Header) ([]byte, bool) {
	tag := h.Get(iscsi.TransferTag)
	switch t := s.awaiting[tag]; {
	case h.Opcode() != iscsi.OpDataOut || tag == iscsi.NoTag || s.login != nil:
		s.violation("data that nobody asked for")
	case t == nil: // its task was aborted
	case h.Get(iscsi.TaskTag) != uint32(t.Tag) || int(h.Get(iscsi.Offset)) != t.Received:
		s.violation("a Data-Out is out of order")
	case h.DataLength() > t.Transfer.BurstEnd-t.Received || h.Has(iscsi.FlagFinal) && h.DataLength() < t.Transfer.BurstEnd-t.Received:
		s.violation("a burst has the wrong length")
	default:
		return t.Data.Bytes[t.Received:][:h.DataLength()], true
	}
	return nil, false
}

func (s *tcpSession) Arrived(h *iscsi.Header) {
	t := s.awaiting[h.Get(iscsi.TransferTag)]
	// A sequence error fails the task once its burst is over (RFC 7143 section 7.9).
	t.Transfer.Damaged = t.Transfer.Damaged || h.Get(iscsi.DataSN) != t.Transfer.NextSN
	t.Transfer.NextSN++
	if t.Received += h.DataLength(); t.Received < t.Transfer.BurstEnd {
		return
	}
	if delete(s.awaiting, t.Transfer.Tag); t.Received < len(t.Data.Bytes) && !t.Transfer.Damaged {
		s.Fetch(t)
	} else {
		t.Fetched(nil)
	}
}

// Respond puts the status in the last Data-In, if there is data.
func (s *tcpSession) Respond(t *scsitarget.Task, data rdma.Local) {
	size, burst := len(data.Bytes), s.params.MaxBurst
	if size == 0 {
		s.SendCopy(s.response(t))
		t.Release()
		return
	}
	for at, sequence, burstEnd := 0, uint32(0), burst; at < size; sequence++ {
		var h *iscsi.Header
		end := min(size, at+s.params.PeerSegment, burstEnd)
		if end == size {
			h = s.status(t, iscsi.OpDataIn, iscsi.FlagFinal|iscsi.FlagStatus)
		} else if h = s.begin(iscsi.OpDataIn, 0, uint32(t.Tag)); end == burstEnd {
			h[1], burstEnd = iscsi.FlagFinal, burstEnd+burst
		}
		h.Set(iscsi.TransferTag, iscsi.NoTag)
		h.Set(iscsi.DataSN, sequence)
		h.Set(iscsi.Offset, uint32(at))
		s.Send(h, data.Slice(at, end))
		at = end
	}
	if data.Lent {
		t.Release()
	} else {
		s.Conn.Stream.Notify(t)
	}
}
