package iscsitarget

import (
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// security is a login's CHAP exchange (RFC 7143 section 12.1.3).
type security struct {
	secrets   target.Secrets
	chosen    bool   // CHAP is the method
	algorithm string // set with the challenge
	challenge *iscsi.Challenge
	proven    bool
}

func (s *security) required() bool   { return s.secrets.CHAPSecret != "" }
func (s *security) exchanging() bool { return s.chosen && !s.proven }

// authenticate takes one request of the security stage.
func (s *security) authenticate(in iscsi.Text, out *iscsi.Text) error {
	switch methods := in.Get("AuthMethod"); {
	case methods != "":
		method := "None"
		if s.chosen = s.required(); s.chosen {
			method = "CHAP"
		}
		if !iscsi.Offers(methods, method) {
			return refusal(iscsi.LoginUnauthenticated, "the host does not offer AuthMethod=%s", method)
		}
		out.Add("AuthMethod", method)
	case !s.exchanging():
	case s.challenge == nil:
		if s.algorithm = iscsi.SHA256; !iscsi.Offers(in.Get("CHAP_A"), s.algorithm) {
			s.algorithm = iscsi.MD5
		}
		if !iscsi.Offers(in.Get("CHAP_A"), s.algorithm) {
			return refusal(iscsi.LoginUnauthenticated, "the host offers neither SHA-256 nor MD5 for CHAP")
		}
		out.Add("CHAP_A", s.algorithm)
		s.challenge = iscsi.NewChallenge(s.algorithm, out)
	case !s.challenge.AnsweredBy(iscsi.Credentials{User: s.secrets.CHAPUser, Secret: s.secrets.CHAPSecret}, in):
		return refusal(iscsi.LoginUnauthenticated, "the CHAP user or secret is wrong")
	case in.Get("CHAP_C") != "":
		return s.proveSelf(in, out)
	default:
		s.proven = true
	}
	return nil
}

func (s *security) proveSelf(in iscsi.Text, out *iscsi.Text) error {
	theirs, err := iscsi.ParseChallenge(s.algorithm, in)
	switch {
	case err != nil:
		return refusal(iscsi.LoginUnauthenticated, "%w", err)
	case theirs.Reflects(s.challenge):
		return refusal(iscsi.LoginUnauthenticated, "the host sent the target's own CHAP challenge back")
	case s.secrets.MutualCHAPSecret == "" || s.secrets.MutualCHAPSecret == s.secrets.CHAPSecret:
		return refusal(iscsi.LoginUnauthenticated, "the host asks for mutual CHAP, and the volume has no second secret")
	}
	theirs.Answer(iscsi.Credentials{User: s.secrets.MutualCHAPUser, Secret: s.secrets.MutualCHAPSecret}, out)
	s.proven = true
	return nil
}
