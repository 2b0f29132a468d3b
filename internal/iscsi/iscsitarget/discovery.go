package iscsitarget

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// discoveryIdle is how long a discovery session, which needs no secret, may stay without asking anything.
const discoveryIdle = time.Minute

// textExchange is a text request and its response, either of which may take several PDUs.
type textExchange struct{ request, response []byte }

func (s *session) keepDiscovering() {
	s.endpoint.Established()
	s.endpoint.Vector.StartTimer(&s.hangUp, discoveryIdle, reactor.Func(func() { s.endpoint.Close(engine.ErrFinished) }))
}

func (s *session) continueText(request *iscsi.Header, data []byte) {
	x := &s.text
	if s.export == "" {
		s.keepDiscovering()
	}
	if request.Get(iscsi.TransferTag) == iscsi.NoTag {
		*x = textExchange{}
	}
	if x.request = append(x.request, data...); len(x.request) > maxText {
		s.violation("a text request above the limit of %d bytes", maxText)
		return
	}
	if !request.Has(iscsi.FlagContinue) && len(x.request) > 0 {
		in, err := iscsi.ParseText(x.request)
		if *x = (textExchange{}); err != nil {
			s.reject(request, rejectInvalidField)
			return
		}
		x.response = s.answerText(in)
	}
	part := x.response[:min(len(x.response), s.params.PeerSegment, iscsi.MaxSegment)]
	flags, tag := uint8(0), uint32(1)
	if x.response = x.response[len(part):]; len(x.response) > 0 {
		flags = iscsi.FlagContinue
	} else if request.Has(iscsi.FlagFinal) {
		flags, tag = iscsi.FlagFinal, iscsi.NoTag
	}
	h := s.begin(iscsi.OpTextResponse, flags, request.Get(iscsi.TaskTag))
	h.Set(iscsi.TransferTag, tag)
	s.send(h, part)
}

func (s *session) answerText(in iscsi.Text) []byte {
	var out iscsi.Text
	listed := false
	for _, p := range in {
		switch {
		case p.Key == "SendTargets" && !listed:
			listed = true
			s.listTargets(p.Value, &out)
		case p.Key == "MaxRecvDataSegmentLength":
			if _, err := s.params.Negotiate(p.Key, p.Value); err != nil {
				out.Add(p.Key, "Reject")
			}
		case p.Key != "InitiatorAlias":
			out.Add(p.Key, "Reject")
		}
	}
	return out.Bytes()
}

// listTargets gives the address that the host came to, which it is sure to reach.
func (s *session) listTargets(which string, out *iscsi.Text) {
	local, caller := s.endpoint.Peer.Local, s.caller
	portal := fmt.Sprintf("%s,%d", netip.AddrPortFrom(local.Addr().Unmap().WithZone(""), local.Port()), portalGroup)
	exports, _ := s.server.catalog.Visible(caller)
	for _, export := range exports {
		name := s.server.iqn(export.Name)
		if strings.EqualFold(which, name) || which == "All" && s.export == "" || (which == "" || which == "All") && export.Name == s.export {
			out.Add("TargetName", name)
			out.Add("TargetAddress", portal)
		}
	}
}
