package iscsitarget

import (
	"bytes"
	"errors"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi/scsitarget"
)

const (
	iserWindow = 136
	// iserReceives leaves room for the immediate commands, task management and NOPs outside the window.
	iserReceives = iserWindow + 2*maxImmediates
	// iserEcho is the most of a NOP's data that is sent back: what Linux's receives hold.
	iserEcho = 128
)

type iserSession struct {
	session
	scsitarget.RDMA
	wire   iscsi.ISER
	buffer iscsi.Buffer
}

func (s *server) acceptRDMA(in *engine.Incoming) {
	if in.Offer.ReadsIn == 0 {
		in.Reject(nil, errors.New("the host accepts no RDMA READ"))
		return
	}
	// InfiniBand pads private data with zeros, so a clear bit alone is no consent.
	terms, invalidates := iscsi.ISERPrivateData, in.Device.Caps().Invalidates && bytes.HasPrefix(in.Offer.PrivateData, iscsi.ISERInvalidation)
	if invalidates {
		terms = iscsi.ISERInvalidation
	}
	_, _ = in.Accept(engine.Options{ // the engine logs a failure
		PrivateData: terms, ReadsOut: in.Offer.ReadsIn,
		SendDepth: 2 * iserReceives, ReceiveDepth: iserReceives, ReceiveSize: iscsi.ISERMessageSize,
		Attach: func(conn *engine.Conn) engine.Handler {
			r := &iserSession{}
			r.wire.Conn, r.Invalidates = conn, invalidates
			r.Start(conn)
			r.init(s, &conn.Endpoint, r, "iser", iserWindow)
			return r
		},
	}, nil)
}

func (*iserSession) loggedIn() {}

func (s *iserSession) Closed(cause error) {
	s.Stop()
	s.session.Closed(cause)
}

func (s *iserSession) SendCopy(h *iscsi.Header, data []byte) { s.wire.SendCopy(h, data) }

func (s *iserSession) Received(m engine.Message) {
	h, data, buffer, err := iscsi.ParseISER(m.Data)
	if err != nil {
		s.Conn.Close(err)
		return
	}
	s.buffer = buffer
	s.receive(h, data, &s.buffer)
}

func (s *iserSession) Respond(t *scsitarget.Task, data rdma.Local) {
	h, sense := s.response(t)
	s.Answer(t, data, append(s.wire.Encode(h, len(sense), iscsi.Buffer{}), sense...))
}
