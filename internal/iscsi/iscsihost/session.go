package iscsihost

import (
	"encoding/binary"
	"fmt"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsihost"
)

const (
	// controlTag is the task tag of a login, text or logout request.
	controlTag = 1 << 16
	// maxListing bounds what a server can make its host read in discovery.
	maxListing = 16 << 20
)

// mover is the part of a transport that carries PDUs other than a command's.
type mover interface {
	SendCopy(h *iscsi.Header, data []byte)
	loggedIn()
}

// session is what TCP and iSER share. It belongs to its connection's loop.
type session struct {
	*scsihost.Conn
	mover  mover
	params iscsi.Params
	login  *login // nil once it is over

	cmdSN, maxCmdSN, expStatSN uint32
	out                        iscsi.Header
	text                       []byte // of a response that continues
	listing, leaving           bool
	listed                     chan iscsi.Text
}

// begin starts a PDU in s.out.
func (s *session) begin(opcode, flags uint8, tag uint32) *iscsi.Header {
	h := &s.out
	h.Reset(opcode, flags, tag)
	h.Set(iscsi.CmdSN, s.cmdSN)
	h.Set(iscsi.ExpStatSN, s.expStatSN)
	return h
}

func (s *session) HasCredit() bool { return !iscsi.Before(s.maxCmdSN, s.cmdSN) && !s.leaving }

func (s *session) Logout() {
	s.leaving = true
	s.mover.SendCopy(s.begin(iscsi.OpLogout|iscsi.Immediate, iscsi.FlagFinal, controlTag), nil)
}

// command starts a command's PDU.
func (s *session) command(c *scsihost.Command) *iscsi.Header {
	flags := uint8(iscsi.FlagFinal | iscsi.FlagSimple)
	if c.Outbound {
		flags |= iscsi.FlagWrite
	} else if len(c.Data) > 0 {
		flags |= iscsi.FlagRead
	}
	h := s.begin(iscsi.OpCommand, flags, uint32(c.Tag))
	s.cmdSN++
	h.SetLUN(uint64(s.LUN))
	h.Set(iscsi.Expected, uint32(len(c.Data)))
	*h.CDB() = c.CDB
	return h
}

// count follows the sequence numbers in any PDU of the target.
func (s *session) count(h *iscsi.Header, isStatus bool) {
	if isStatus {
		s.expStatSN = h.Get(iscsi.StatSN) + 1
	}
	most := h.Get(iscsi.MaxCmdSN)
	if s.login != nil || iscsi.Before(s.maxCmdSN, most) && !iscsi.Before(most, h.Get(iscsi.ExpCmdSN)-1) {
		s.maxCmdSN = most
	}
}

// receive takes the PDUs that are the same on TCP and iSER.
func (s *session) receive(h *iscsi.Header, data []byte) {
	opcode := h.Opcode()
	s.count(h, opcode != iscsi.OpNopIn)
	switch {
	case s.login != nil:
		if err := s.continueLogin(h, data); err != nil {
			s.Endpoint.Close(err)
		}
	case opcode == iscsi.OpNopIn:
		s.answerPing(h)
	case opcode == iscsi.OpTextResponse && s.listing:
		s.continueListing(h, data)
	case opcode == iscsi.OpLogoutResponse:
		s.Endpoint.Close(engine.ErrFinished)
	case opcode == iscsi.OpAsync:
		if event := h[36]; event >= 1 && event <= 4 { // the others are SCSI's, or a vendor's
			s.Endpoint.Close(fmt.Errorf("the server asks this host to log in again (event %d)", event))
		}
	case opcode == iscsi.OpReject:
		s.Endpoint.Close(fmt.Errorf("the server rejected a PDU, for reason %#x", h[2]))
	default:
		s.Violation("unexpected opcode %#x", opcode)
	}
	s.Pump()
}

// outcome reads a SCSI Response, or a Data-In with status.
func outcome(h *iscsi.Header, data []byte) (result scsi.Result, residual int64) {
	if h.Opcode() == iscsi.OpResponse && h[2] != 0 { // the target failed, and the status means nothing
		return scsi.InternalFailure, 0
	}
	if h.Has(iscsi.FlagUnderflow) {
		residual = int64(h.Get(iscsi.Residual))
	} else if h.Has(iscsi.FlagOverflow) {
		residual = -int64(h.Get(iscsi.Residual))
	}
	if len(data) >= 2 {
		data = data[2:min(len(data), 2+int(binary.BigEndian.Uint16(data)))]
	}
	return scsi.ParseResult(h[3], data), residual
}

func (s *session) answerPing(ping *iscsi.Header) {
	if tag := ping.Get(iscsi.TransferTag); tag != iscsi.NoTag {
		h := s.begin(iscsi.OpNopOut|iscsi.Immediate, iscsi.FlagFinal, iscsi.NoTag)
		h.SetLUN(ping.LUN())
		h.Set(iscsi.TransferTag, tag)
		s.mover.SendCopy(h, nil)
	}
}

func (s *session) askForTargets() {
	s.listing = true
	s.sendText(iscsi.NoTag, []byte("SendTargets=All\x00"))
}

func (s *session) sendText(transferTag uint32, data []byte) {
	h := s.begin(iscsi.OpText, iscsi.FlagFinal, controlTag)
	s.cmdSN++
	h.Set(iscsi.TransferTag, transferTag)
	s.mover.SendCopy(h, data)
}

func (s *session) continueListing(h *iscsi.Header, data []byte) {
	if s.text = append(s.text, data...); len(s.text) > maxListing {
		s.Violation("its list of targets exceeds %d bytes", maxListing)
	} else if !h.Has(iscsi.FlagFinal) {
		s.sendText(h.Get(iscsi.TransferTag), nil)
	} else if text, err := iscsi.ParseText(s.text); err != nil {
		s.Violation("%w", err)
	} else {
		s.listing = false
		s.listed <- text
	}
}
