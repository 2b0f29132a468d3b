package iscsitarget

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsitarget"
	"github.com/millrace-storage/millrace/internal/target"
)

const (
	// maxImmediates bounds the commands that a host may have outside its window.
	maxImmediates = 8
	// farewell is how long a connection stays for the host to read a last response and hang up.
	farewell = 2 * time.Second
)

// The reasons of a Reject.
const (
	rejectProtocol     = 0x04
	rejectUnsupported  = 0x05
	rejectImmediate    = 0x06
	rejectInvalidField = 0x09
)

// mover is the part of a transport that carries PDUs other than a task's.
type mover interface {
	scsitarget.Transport
	SendCopy(h *iscsi.Header, data []byte)
	// loggedIn follows the last login response.
	loggedIn()
}

// session is what TCP and iSER share.
type session struct {
	server   *server
	endpoint *engine.Endpoint
	mover    mover
	queue    scsitarget.Queue
	params   iscsi.Params
	caller   target.Caller
	login    *login // nil once it is over
	export   string // empty in a discovery session

	window                     int
	statSN, expCmdSN, maxCmdSN uint32
	out                        iscsi.Header
	sense                      [2 + scsi.SenseSize]byte
	text                       textExchange
	ending                     bool // nothing more is read
	hangUp                     reactor.Timer
	closed                     bool
}

func (s *session) init(server *server, endpoint *engine.Endpoint, m mover, scheme string, window int) {
	s.server, s.endpoint, s.mover, s.window = server, endpoint, m, window
	s.params, s.login = iscsi.NewParams(scheme == "iser", true), &login{}
	s.caller = target.Caller{Peer: endpoint.Peer, Protocol: scheme}
	s.queue.Init(server.scsi, endpoint, m)
}

// Closed implements both kinds of handler.
func (s *session) Closed(cause error) {
	s.closed = true
	s.endpoint.Vector.StopTimer(&s.hangUp)
	s.queue.Closed(cause)
}

// end closes the connection once the host has had time to read the last response.
func (s *session) end(cause error) {
	if s.ending = true; s.closed {
		return
	}
	if s.caller.Protocol == "iser" {
		s.endpoint.Vector.StartTimer(&s.hangUp, farewell, reactor.Func(func() { s.endpoint.Close(cause) }))
	} else {
		s.endpoint.Close(cause)
	}
}

func (s *session) violation(format string, args ...any) {
	s.endpoint.Close(fmt.Errorf("the host broke the iSCSI protocol: "+format, args...))
}

// begin starts a PDU in s.out.
func (s *session) begin(opcode, flags uint8, tag uint32) *iscsi.Header {
	h := &s.out
	h.Reset(opcode, flags, tag)
	h.Set(iscsi.StatSN, s.statSN)
	h.Set(iscsi.ExpCmdSN, s.expCmdSN)
	h.Set(iscsi.MaxCmdSN, s.maxCmdSN)
	return h
}

// send sends a PDU that counts as a status.
func (s *session) send(h *iscsi.Header, data []byte) {
	if s.statSN++; !s.closed {
		s.mover.SendCopy(h, data)
	}
}

func (s *session) reject(request *iscsi.Header, reason uint8) {
	h := s.begin(iscsi.OpReject, iscsi.FlagFinal, iscsi.NoTag)
	h[2] = reason
	s.send(h, request[:])
}

// receive takes any PDU but Data-Out. The buffer is iSER's.
func (s *session) receive(h *iscsi.Header, data []byte, buffer *iscsi.Buffer) {
	opcode := h.Opcode()
	switch {
	case s.ending:
		return
	case s.login != nil:
		s.continueLogin(h, data)
		return
	case opcode > iscsi.OpLogout || opcode == iscsi.OpLogin || opcode == iscsi.OpDataOut:
		s.reject(h, rejectUnsupported)
		return
	case h.IsImmediate():
	case h.Get(iscsi.CmdSN) != s.expCmdSN || iscsi.Before(s.maxCmdSN, s.expCmdSN):
		return // RFC 7143 section 4.2.2.1; on one connection nothing can fill a gap either
	default:
		if s.expCmdSN++; opcode != iscsi.OpCommand || s.export == "" {
			s.maxCmdSN++
		}
	}
	switch {
	case opcode == iscsi.OpCommand && s.export != "":
		s.command(h, data, buffer)
	case opcode == iscsi.OpFunction && s.export != "":
		s.function(h)
	case opcode == iscsi.OpNopOut:
		s.nop(h, data)
	case opcode == iscsi.OpText:
		s.continueText(h, data)
	case opcode == iscsi.OpLogout:
		s.logout(h)
	default:
		s.reject(h, rejectProtocol)
	}
}

var attributes = [8]scsitarget.Attribute{2: scsitarget.Ordered, 3: scsitarget.HeadOfQueue}

func (s *session) command(h *iscsi.Header, data []byte, buffer *iscsi.Buffer) {
	expected, writes, reads := h.Get(iscsi.Expected), h.Has(iscsi.FlagWrite), h.Has(iscsi.FlagRead)
	switch {
	case len(data) > 0 && (!writes || len(data) > min(int(expected), s.params.MaxImmediate())):
		s.violation("%d bytes of immediate data", len(data))
		return
	case h.IsImmediate() && s.queue.Active()+int(s.maxCmdSN+1-s.expCmdSN) >= s.window+maxImmediates:
		s.reject(h, rejectImmediate)
		return
	case !writes && !reads:
		expected = 0
	}
	t := s.queue.NewTask()
	t.CDB, t.LUN, t.Tag, t.Attribute = *h.CDB(), scsi.LUN(h.LUN()), uint64(h.Get(iscsi.TaskTag)), attributes[h[1]&7]
	t.Expected, t.Outbound, t.Transfer.Uncounted = expected, writes, h.IsImmediate()
	possible := !writes || !reads
	if buffer != nil && int(expected) > len(data) {
		possible = possible && buffer.Write == writes && buffer.Read == reads
		buffer.Length = expected - uint32(len(data))
		t.Remote = append(t.Remote, buffer.Remote)
	}
	if possible {
		s.queue.Submit(t, data)
	} else {
		t.Refuse()
	}
}

// Drop implements scsitarget.Transport.
func (s *session) Drop(t *scsitarget.Task) {
	if !t.Transfer.Uncounted {
		s.maxCmdSN++
	}
}

// status starts the PDU that carries a task's status: a response, or its last Data-In.
func (s *session) status(t *scsitarget.Task, opcode, flags uint8) *iscsi.Header {
	s.Drop(t)
	residual := t.Residual()
	if residual > 0 {
		flags |= iscsi.FlagUnderflow
	} else if residual < 0 {
		flags, residual = flags|iscsi.FlagOverflow, -residual
	}
	h := s.begin(opcode, flags, uint32(t.Tag))
	s.statSN++
	h[3] = t.Result.Status()
	h.Set(iscsi.Residual, uint32(residual))
	return h
}

// response returns a task's SCSI Response.
func (s *session) response(t *scsitarget.Task) (*iscsi.Header, []byte) {
	h := s.status(t, iscsi.OpResponse, iscsi.FlagFinal)
	h.Set(iscsi.DataSN, t.Transfer.Bursts)
	if data := t.AppendSense(s.sense[:2]); len(data) > 2 {
		binary.BigEndian.PutUint16(data, uint16(len(data)-2))
		return h, data
	}
	return h, nil
}

func (s *session) nop(request *iscsi.Header, data []byte) {
	if tag := request.Get(iscsi.TaskTag); tag != iscsi.NoTag {
		h := s.begin(iscsi.OpNopIn, iscsi.FlagFinal, tag)
		h.SetLUN(request.LUN())
		h.Set(iscsi.TransferTag, iscsi.NoTag)
		limit := s.params.PeerSegment
		if s.caller.Protocol == "iser" {
			limit = iserEcho
		}
		s.send(h, data[:min(len(data), limit)])
	}
}

const coldReset = 7

var functions = map[uint8]scsitarget.Function{
	1: scsitarget.AbortTask, 2: scsitarget.AbortTaskSet, 4: scsitarget.AbortTaskSet,
	5: scsitarget.ResetUnit, 6: scsitarget.ResetTarget, coldReset: scsitarget.ResetTarget,
}

var outcomes = [...]uint8{
	scsitarget.Complete: 0, scsitarget.NoSuchTask: 1, scsitarget.NoSuchUnit: 2, scsitarget.NotSupported: 5, scsitarget.Rejected: 255,
}

func (s *session) function(request *iscsi.Header) {
	code, tag := request[1]&0x7f, request.Get(iscsi.TaskTag)
	s.queue.Manage(functions[code], scsi.LUN(request.LUN()), uint64(request.Get(iscsi.ReferencedTag)), func(outcome scsitarget.Outcome) {
		h := s.begin(iscsi.OpFunctionResponse, iscsi.FlagFinal, tag)
		h[2] = outcomes[outcome]
		if s.send(h, nil); code == coldReset && outcome == scsitarget.Complete {
			s.queue.EndSessions()
		}
	})
}

func (s *session) logout(request *iscsi.Header) {
	const forRecovery, noRecovery = 2, 2
	tag := request.Get(iscsi.TaskTag)
	if request[1]&0x7f >= forRecovery {
		h := s.begin(iscsi.OpLogoutResponse, iscsi.FlagFinal, tag)
		h[2] = noRecovery
		s.send(h, nil)
		return
	}
	s.ending = true
	s.queue.Logout(func() {
		s.send(s.begin(iscsi.OpLogoutResponse, iscsi.FlagFinal, tag), nil)
		s.end(engine.ErrFinished)
	})
}
