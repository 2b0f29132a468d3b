package iscsihost

import (
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/iscsi"
)

// maxRounds bounds the responses of one login.
const maxRounds = 32

var errTargetUnproven = fmt.Errorf("%w: the server did not prove that it knows the mutual CHAP secret", initiator.ErrDenied)

// login is a session's state until it reaches the full feature phase.
type login struct {
	*binding
	target string // empty for discovery
	isid   uint64 // in the top 48 bits
	done   chan struct{}

	stage     uint8
	rounds    int
	offered   iscsi.Text
	challenge *iscsi.Challenge // ours, for mutual CHAP
	answered  bool
	proven    bool // the target
}

func (s *session) beginLogin() {
	l := s.login
	var out iscsi.Text
	out.Add("InitiatorName", l.self)
	if l.target == "" {
		out.Add("SessionType", "Discovery")
	} else {
		out.Add("SessionType", "Normal")
		out.Add("TargetName", l.target)
	}
	if l.own.Secret == "" {
		out.Add("AuthMethod", "None")
	} else {
		out.Add("AuthMethod", "CHAP,None")
	}
	s.sendLogin(out, true)
}

func (s *session) sendLogin(out iscsi.Text, transit bool) {
	l := s.login
	flags := l.stage << 2
	if transit {
		flags |= iscsi.FlagTransit | l.stage<<1 | 1 // the next stage
	}
	h := s.begin(iscsi.OpLogin|iscsi.Immediate, flags, controlTag)
	h.SetLUN(l.isid)
	s.mover.SendCopy(h, out.Bytes())
}

func (s *session) continueLogin(h *iscsi.Header, data []byte) error {
	l := s.login
	if l.rounds++; h.Opcode() != iscsi.OpLoginResponse || l.rounds > maxRounds {
		return initiator.ProtocolError("the login does not end")
	} else if status := h.LoginStatus(); status != 0 {
		return l.explain(status)
	}
	if s.text = append(s.text, data...); h.Has(iscsi.FlagContinue) {
		s.sendLogin(nil, false)
		return nil
	}
	in, err := iscsi.ParseText(s.text)
	if s.text = nil; err != nil {
		return initiator.ProtocolError("%w", err)
	}
	var out iscsi.Text
	transit := true
	if l.stage == iscsi.StageSecurity {
		transit, err = l.authenticate(in, &out)
	} else {
		err = s.negotiate(in, &out)
	}
	switch _, next := h.Stages(); {
	case err != nil:
		return err
	case !h.Has(iscsi.FlagTransit):
		s.sendLogin(out, transit)
	case next != l.stage<<1|1:
		return initiator.ProtocolError("the login goes from stage %d to %d", l.stage, next)
	case l.mutual.Secret != "" && !l.proven && l.target != "":
		return errTargetUnproven
	case next == iscsi.StageOperational:
		l.stage, l.offered = next, l.offer()
		s.sendLogin(l.offered, true)
	default:
		return s.finishLogin()
	}
	return nil
}

func (l *login) explain(status iscsi.LoginStatus) error {
	switch {
	case status == iscsi.LoginUnauthenticated && l.own.Secret == "":
		return fmt.Errorf("%w: the server demands CHAP: set MILLRACE_CHAP_USER and MILLRACE_CHAP_SECRET, or give secrets_file", initiator.ErrDenied)
	case status == iscsi.LoginUnauthenticated:
		return fmt.Errorf("%w: CHAP failed: check the users and secrets", initiator.ErrDenied)
	case status == iscsi.LoginUnauthorized:
		return fmt.Errorf("%w: the server does not allow the initiator %q", initiator.ErrDenied, l.self)
	case status == iscsi.LoginNotFound:
		return fmt.Errorf("%w: the server has no target %q", initiator.ErrNotFound, l.target)
	case status == iscsi.LoginUnavailable:
		return fmt.Errorf("the target %q is not available yet", l.target)
	case status>>8 == 1:
		return errors.New("the server redirects to another portal: name that one in the URL")
	}
	return status
}

// authenticate takes one response of the security stage, and reports whether this host is ready to leave it.
func (l *login) authenticate(in iscsi.Text, out *iscsi.Text) (ready bool, err error) {
	switch {
	case l.own.Secret == "":
	case in.Get("AuthMethod") == "CHAP":
		out.Add("CHAP_A", iscsi.MD5+","+iscsi.SHA256) // some targets take 7 for another hash, and the first that they know
		return false, nil
	case in.Get("CHAP_C") != "" && !l.answered:
		theirs, err := iscsi.ParseChallenge(in.Get("CHAP_A"), in)
		if err != nil {
			return false, initiator.ProtocolError("%w", err)
		}
		theirs.Answer(l.own, out)
		if l.answered = true; l.mutual.Secret != "" {
			l.challenge = iscsi.NewChallenge(in.Get("CHAP_A"), out)
		}
	case l.challenge != nil && !l.proven:
		if l.proven = l.challenge.AnsweredBy(l.mutual, in); !l.proven {
			return false, errTargetUnproven
		}
	}
	return true, nil
}

func (l *login) offer() (out iscsi.Text) {
	digests := map[bool]string{true: "CRC32C", false: "None,CRC32C"}
	switch {
	case l.Scheme == "iser":
		digests[false] = "None"
		out.Add("RDMAExtensions", "Yes")
		out.Add("InitiatorRecvDataSegmentLength", iscsi.LoginSegment)
		out.Add("TargetRecvDataSegmentLength", iscsi.LoginSegment)
	case l.target == "":
		out.Add("MaxRecvDataSegmentLength", iscsi.MaxSegment)
	default:
		out.Add("MaxRecvDataSegmentLength", iscsi.MaxBurst)
	}
	out.Add("HeaderDigest", digests[l.headerDigest && l.target != ""])
	out.Add("DataDigest", digests[l.dataDigest && l.target != ""])
	if l.target != "" {
		out.Add("ImmediateData", "Yes")
		out.Add("MaxBurstLength", iscsi.MaxBurst)
		out.Add("FirstBurstLength", iscsi.MaxSegment)
		out.Add("DefaultTime2Wait", 0)
		out = append(out, iscsi.Fixed...)
	}
	return out
}

// negotiate adopts the target's answers, and answers its own offers.
func (s *session) negotiate(in iscsi.Text, out *iscsi.Text) error {
	for _, p := range in {
		result, err := s.params.Negotiate(p.Key, p.Value)
		if err != nil {
			return initiator.ProtocolError("%w", err)
		}
		if result != "" && s.login.offered.Get(p.Key) == "" {
			out.Add(p.Key, result)
		}
	}
	return nil
}

func (s *session) finishLogin() error {
	l, p := s.login, &s.params
	switch {
	case l.target == "":
	case l.headerDigest && !p.HeaderDigest || l.dataDigest && !p.DataDigest:
		return errors.New("the server does not do the digest that the URL asks for")
	case l.Scheme == "iser" && !p.Extensions:
		return errors.New("the server does not agree to iSER")
	}
	s.login, s.MaxImmediate = nil, p.MaxImmediate()
	s.mover.loggedIn()
	close(l.done)
	return nil
}
