package oncrpc

import (
	"errors"
	"fmt"
	"slices"
)

const (
	rpcVersion = 2
	kindCall   = 0
	kindReply  = 1
	maxAuth    = 400
	maxMachine = 255
	tooWeak    = 5
)

// Authentication flavors.
const (
	AuthNone = 0
	AuthSys  = 1
)

// MaxGroups is the most supplementary groups of a credential.
const MaxGroups = 16

// Nobody is the user and group of a caller without a credential.
const Nobody = 65534

// LastFragment is the top bit of a TCP record mark, whose other bits are the fragment's length.
const LastFragment = 1 << 31

// Credential is who a caller claims to be (AUTH_SYS).
type Credential struct {
	User, Group uint32
	GroupCount  int
	Groups      [MaxGroups]uint32
}

// InGroup reports whether a group is the caller's own or one of its others.
func (c *Credential) InGroup(group uint32) bool {
	return c.Group == group || slices.Contains(c.Groups[:c.GroupCount], group)
}

// Procedure names what is called.
type Procedure struct{ Program, Version, Number uint32 }

// CallHeader is what precedes a call's arguments.
type CallHeader struct {
	XID uint32
	Procedure
	Credential Credential
}

// Outcome is what the RPC layer says about a call. Up to SystemError the values are those of accept_stat.
type Outcome uint32

// The outcomes.
const (
	Success Outcome = iota
	NoProgram
	NoVersion
	NoProcedure
	GarbageArguments
	SystemError
	WrongRPCVersion
	BadCredential
)

func (o Outcome) Error() string {
	return "RPC: " + [...]string{
		"success", "the program is not served", "the program's version is not served", "the procedure is not served",
		"the server cannot decode the call", "the server failed", "version 2 is not served", "the server refuses this credential",
	}[o]
}

// ErrMalformed says that a message is too broken to be answered.
var ErrMalformed = errors.New("a malformed RPC message")

// Encode writes the header with an AUTH_SYS credential.
func (h *CallHeader) Encode(w *Writer) {
	c := &h.Credential
	w.Uint32(h.XID, kindCall, rpcVersion, h.Program, h.Version, h.Number)
	w.Uint32(AuthSys, uint32(20+4*c.GroupCount), 0, 0, c.User, c.Group, uint32(c.GroupCount)) // no stamp or machine name
	w.Uint32(c.Groups[:c.GroupCount]...)
	w.Uint32(AuthNone, 0)
}

// Decode reads a header. An outcome other than Success is the answer to give.
func (h *CallHeader) Decode(r *Reader) (Outcome, error) {
	h.XID = r.Uint32()
	if kind, version := r.Uint32(), r.Uint32(); r.Bad || kind != kindCall {
		return 0, ErrMalformed
	} else if version != rpcVersion {
		return WrongRPCVersion, nil
	}
	h.Procedure = Procedure{r.Uint32(), r.Uint32(), r.Uint32()}
	flavor, body := r.Uint32(), Reader{Rest: r.Opaque(maxAuth)}
	r.Uint32()
	r.Opaque(maxAuth)
	c := &h.Credential
	*c = Credential{User: Nobody, Group: Nobody}
	if flavor == AuthSys {
		body.Uint32()
		body.Opaque(maxMachine)
		c.User, c.Group, c.GroupCount = body.Uint32(), body.Uint32(), int(body.Enum(MaxGroups))
		for i := range c.GroupCount {
			c.Groups[i] = body.Uint32()
		}
	}
	if r.Bad || body.Bad || flavor > AuthSys {
		return BadCredential, nil
	}
	return Success, nil
}

// EncodeReply writes what precedes a reply's results. After NoVersion, the lowest and highest served follow.
func EncodeReply(w *Writer, xid uint32, outcome Outcome) {
	switch outcome {
	case WrongRPCVersion:
		w.Uint32(xid, kindReply, 1, 0, rpcVersion, rpcVersion)
	case BadCredential:
		w.Uint32(xid, kindReply, 1, 1, 1)
	default:
		w.Uint32(xid, kindReply, 0, AuthNone, 0, uint32(outcome))
	}
}

// DecodeReply reads what precedes a reply's results. The error is nil, ErrMalformed, or wraps an Outcome.
func DecodeReply(r *Reader) error {
	r.Uint32()
	kind, denied, outcome := r.Uint32(), r.Bool(), WrongRPCVersion
	if !denied {
		r.Uint32()
		r.Opaque(maxAuth)
		outcome = Outcome(r.Enum(uint32(SystemError)))
	} else if r.Bool() {
		if outcome = BadCredential; r.Uint32() == tooWeak {
			return fmt.Errorf("%w as too weak: it may want Kerberos, or a privileged port unless the export is marked insecure", outcome)
		}
	}
	switch {
	case r.Bad || kind != kindReply:
		return ErrMalformed
	case outcome != Success:
		return outcome
	}
	return nil
}
