package iscsitarget

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi/scsitarget"
	"github.com/millrace-storage/millrace/internal/target"
)

// maxText bounds the keys of a whole login, and of one text request.
const maxText = 64 << 10

// login is a session's state until it reaches the full feature phase.
type login struct {
	begun    bool
	stage    uint8
	isid     uint64 // in the top 48 bits
	pending  []byte // of a request that continues
	total    int
	declared bool // our segment length
	seen     map[string]bool
	security
}

func refusal(status iscsi.LoginStatus, format string, args ...any) error {
	return fmt.Errorf("%w: %w", status, fmt.Errorf(format, args...))
}

func (s *session) continueLogin(request *iscsi.Header, data []byte) {
	l := s.login
	if !l.begun {
		if request.Opcode() != iscsi.OpLogin {
			s.violation("its first PDU is not a login")
			return
		}
		l.stage, _ = request.Stages()
		l.begun, l.isid, s.expCmdSN, s.statSN = true, request.LUN()&^0xffff, request.Get(iscsi.CmdSN), request.Get(iscsi.ExpStatSN)
		s.maxCmdSN = s.expCmdSN + uint32(s.window) - 1
	}
	current := l.stage
	answer, err := s.loginStep(request, data)
	h := s.begin(iscsi.OpLoginResponse, current<<2, request.Get(iscsi.TaskTag))
	h.SetLUN(l.isid)
	if err != nil {
		status, known := errors.AsType[iscsi.LoginStatus](err)
		if !known {
			status = iscsi.LoginInitiatorError
		}
		h.SetLoginStatus(status)
		s.send(h, nil)
		s.endpoint.Vector.Log().Warn("login refused", "peer", s.endpoint.Peer.Remote, "port", s.endpoint.Peer.Local.Port(), "cause", err)
		s.end(engine.ErrFinished)
		return
	}
	if l.stage != current {
		h[1] |= iscsi.FlagTransit | l.stage
	}
	if l.stage == iscsi.StageFullFeature {
		h.SetLUN(l.isid | uint64(s.server.sessions.Add(1)%0xffff+1))
	}
	if s.send(h, answer); l.stage == iscsi.StageFullFeature {
		s.login = nil
		s.mover.loggedIn()
		if s.export != "" {
			s.endpoint.Established()
		} else {
			s.keepDiscovering()
		}
	}
}

// loginStep returns the answer to one request, and moves to the next stage if it is time to.
func (s *session) loginStep(request *iscsi.Header, data []byte) ([]byte, error) {
	l := s.login
	current, next := request.Stages()
	transit := request.Has(iscsi.FlagTransit)
	switch l.total += len(data); {
	case request.Opcode() != iscsi.OpLogin:
		return nil, refusal(iscsi.LoginInvalidRequest, "opcode %#x during the login", request.Opcode())
	case request[3] != 0:
		return nil, refusal(iscsi.LoginBadVersion, "version %d is not supported", request[3])
	case request.LUN() != l.isid:
		return nil, refusal(iscsi.LoginNoSession, "a session has only one connection")
	case current != l.stage || current > iscsi.StageOperational || transit && (next <= current || next == 2 || request.Has(iscsi.FlagContinue)):
		return nil, fmt.Errorf("a login cannot go from stage %d to %d here", current, next)
	case l.total > maxText || len(data) > iscsi.LoginSegment:
		return nil, fmt.Errorf("the login text exceeds %d bytes in a PDU or %d in all", iscsi.LoginSegment, maxText)
	}
	if l.pending = append(l.pending, data...); request.Has(iscsi.FlagContinue) {
		return nil, nil
	}
	in, err := iscsi.ParseText(l.pending)
	l.pending = nil
	var out iscsi.Text
	if err == nil && l.seen == nil {
		l.seen = map[string]bool{}
		err = s.identify(in, &out)
	}
	if err == nil {
		err = s.negotiate(in, &out)
	}
	if err != nil {
		return nil, err
	}
	if current == iscsi.StageSecurity {
		if err := l.authenticate(in, &out); err != nil {
			return nil, err
		}
	}
	answer := out.Bytes()
	switch {
	case len(answer) > iscsi.LoginSegment:
		return nil, errors.New("the login has too many keys")
	case current == iscsi.StageSecurity && l.exchanging():
		return answer, nil
	case l.required() && !l.proven && (transit || current != iscsi.StageSecurity):
		return nil, refusal(iscsi.LoginUnauthenticated, "volume %s needs CHAP", s.export)
	case transit && next == iscsi.StageFullFeature:
		err = s.attach()
	}
	if transit && err == nil {
		l.stage = next
	}
	return answer, err
}

// identify reads the keys of the first request.
func (s *session) identify(in iscsi.Text, out *iscsi.Text) error {
	l, name, wanted := s.login, in.Get("InitiatorName"), in.Get("TargetName")
	odd := func(r rune) bool { return !unicode.IsGraphic(r) || unicode.IsSpace(r) }
	if name == "" || len(name) > iscsi.MaxName || !utf8.ValidString(name) || strings.ContainsFunc(name, odd) {
		return refusal(iscsi.LoginMissingParameter, "there is no valid InitiatorName")
	}
	s.caller.Name = name
	s.caller.ID = reservation.Host(fmt.Sprintf("%s%s,i,0x%012x", scsitarget.ISCSIHostPrefix, strings.ToLower(name), l.isid>>16))
	s.caller.Authenticates = authenticates
	switch kind := in.Get("SessionType"); {
	case kind == "Discovery":
		return nil
	case kind != "" && kind != "Normal":
		return refusal(iscsi.LoginBadSessionType, "unknown session type %.32q", kind)
	case wanted == "":
		return refusal(iscsi.LoginMissingParameter, "there is no TargetName")
	}
	export, err := s.server.catalog.Find(s.caller, func(export string) bool { return strings.EqualFold(s.server.iqn(export), wanted) })
	if err != nil {
		return refusal(loginStatusOf(err), "%q asks for %.223q: %w", name, wanted, err)
	}
	s.export, l.secrets = export.Name, export.Secrets
	out.Add("TargetPortalGroupTag", portalGroup)
	return nil
}

// loginStatusOf takes the catalog's refusal.
func loginStatusOf(err error) iscsi.LoginStatus {
	switch {
	case errors.Is(err, target.ErrNotReady):
		return iscsi.LoginUnavailable // hosts try again after this one
	case errors.Is(err, target.ErrNotFound):
		return iscsi.LoginNotFound
	}
	return iscsi.LoginUnauthorized
}

func (s *session) negotiate(in iscsi.Text, out *iscsi.Text) error {
	l := s.login
	for _, p := range in {
		if p.Key == "InitiatorName" || p.Key == "TargetName" || p.Key == "SessionType" {
			continue // some hosts repeat them, and only the first count
		}
		if l.seen[p.Key] {
			return fmt.Errorf("the key %q came twice", p.Key)
		}
		if l.seen[p.Key] = true; p.Key == "AuthMethod" || strings.HasPrefix(p.Key, "CHAP_") {
			continue
		}
		result, err := s.params.Negotiate(p.Key, p.Value)
		if err != nil {
			return err
		}
		if result != "" {
			out.Add(p.Key, result)
		}
	}
	if l.stage == iscsi.StageOperational && !l.declared && s.caller.Protocol != "iser" {
		l.declared = true
		out.Add("MaxRecvDataSegmentLength", iscsi.MaxSegment)
	}
	return nil
}

// attach begins a normal session, in place of the host's earlier one with this ISID.
func (s *session) attach() error {
	switch {
	case s.export == "":
		return nil
	case s.caller.Protocol == "iser" && !s.params.Extensions:
		return refusal(iscsi.LoginMissingParameter, "an RDMA connection needs RDMAExtensions=Yes")
	case !s.login.proven: // the host must go if the volume gets a secret
		s.caller.Authenticates = nil
	}
	if err := s.queue.Login(s.export, s.caller, false); err != nil {
		return refusal(loginStatusOf(err), "%w", err)
	}
	return nil
}

func authenticates(secrets target.Secrets) bool { return secrets.CHAPSecret != "" }
