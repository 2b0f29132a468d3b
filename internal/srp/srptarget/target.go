// Package srptarget serves a catalog's exports as SRP target ports.
package srptarget

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsitarget"
	"github.com/millrace-storage/millrace/internal/srp"
	"github.com/millrace-storage/millrace/internal/target"
)

const (
	// credits lets a host keep 128 commands in flight, and still manage them.
	credits    = 136
	maxRequest = engine.SharedReceiveSize
	// maxResponse has room for sense data behind a function's code.
	maxResponse = srp.ResponseSize + 4 + scsi.SenseSize + 6
)

type server struct {
	catalog *target.Catalog
	scsi    *scsitarget.Server
}

// Serve implements protocol.Protocol.
func Serve(e *engine.Engine, catalog *target.Catalog) (protocol.Server, error) {
	s := &server{catalog, scsitarget.NewServer(e, catalog)}
	return protocol.Server{RDMA: s.accept, ConnectLine: s.connectLine}, nil
}

// connectLine sets initiator_ext because Linux takes two logins with equal identifiers for one, although
// they go to different servers or addresses.
func (s *server) connectLine(scheme string, export *target.Export, address netip.Addr, ports map[string]uint16) string {
	port, path := srp.PortOf(export.Name), target.DeriveID(s.catalog.Server, "srp "+address.String())
	return fmt.Sprintf("modprobe ib_srp && echo 'id_ext=%x,ioc_guid=%x,initiator_ext=%x,dest=%s' > /sys/class/infiniband_srp/*/add_target",
		port[:8], port[8:], path[:8], netip.AddrPortFrom(address, ports[scheme]))
}

// hostOf names an initiator port. Linux on iWARP has no GUID to put in it, so its address must tell it from others.
func hostOf(port srp.PortID, address netip.Addr) reservation.Host {
	name := scsitarget.SRPHostPrefix + port.String()
	if [8]byte(port[8:]) == [8]byte{} {
		name += "@" + address.Unmap().WithZone("").String()
	}
	return reservation.Host(name)
}

func (s *server) accept(in *engine.Incoming) {
	login, err := srp.Unmarshal[srp.Login](in.Offer.PrivateData)
	refusal := func(reason srp.Reason) []byte {
		return srp.Marshal(srp.Reject{Type: srp.TypeReject, Reason: reason, Tag: login.Tag, Formats: srp.Formats})
	}
	if err != nil {
		in.Reject(refusal(srp.ReasonUnspecified), err)
		return
	}
	caller := target.Caller{Peer: in.Peer, Protocol: "srp", ID: hostOf(login.Initiator, in.Peer.Remote.Addr())}
	export, reason, err := s.check(&login, caller, in.Offer)
	if err != nil {
		in.Reject(refusal(reason), err)
		return
	}
	accept := srp.Accept{Type: srp.TypeAccept, Credits: credits, Tag: login.Tag, MaxRequest: maxRequest, MaxResponse: maxResponse, Formats: srp.Formats}
	c := &channel{}
	if login.Flags&srp.FlagImmediate != 0 && login.ImmediateOffset > srp.CommandSize {
		accept.Flags, c.immediateOffset = srp.FlagImmediate, int(login.ImmediateOffset)
	}
	_, _ = in.Accept(engine.Options{ // the engine logs a failure
		PrivateData: srp.Marshal(accept), ReadsOut: in.Offer.ReadsIn,
		SendDepth: 2 * credits, ReceiveDepth: credits, ReceiveSize: maxRequest,
		Attach: func(conn *engine.Conn) engine.Handler {
			c.Start(conn)
			c.Init(s.scsi, &conn.Endpoint, c)
			err := c.Login(export, caller, login.Flags&srp.FlagMultiChannel != 0)
			c.open = err == nil
			conn.Vector.Defer(reactor.Func(func() { // once the connection has joined its vector
				if conn.Established(); err != nil {
					conn.Close(err)
				}
			}))
			return c
		},
	}, refusal(srp.ReasonResources))
}

// check returns the name of the export that a login may use.
func (s *server) check(login *srp.Login, caller target.Caller, offer rdma.Params) (string, srp.Reason, error) {
	switch {
	case login.Type != srp.TypeLogin:
		return "", srp.ReasonUnspecified, errors.New("the request is not an SRP login")
	case login.MaxRequest > maxRequest:
		return "", srp.ReasonRequestTooLong, fmt.Errorf("requests of %d bytes: the limit is %d", login.MaxRequest, maxRequest)
	case login.Formats&^(srp.Formats|1<<3) != 0:
		return "", srp.ReasonFormats, fmt.Errorf("unknown descriptor formats %#x", login.Formats)
	case offer.ReadsIn == 0:
		return "", srp.ReasonUnspecified, errors.New("the host accepts no RDMA READ")
	}
	switch export, err := s.catalog.Find(caller, func(name string) bool { return srp.PortOf(name) == login.Target }); {
	case errors.Is(err, target.ErrNotFound):
		return "", srp.ReasonNoSuchPort, fmt.Errorf("target port %s: %w", login.Target, err)
	case err != nil:
		return "", srp.ReasonChannelLimit, fmt.Errorf("target port %s: %w", login.Target, err)
	default:
		return export.Name, 0, nil
	}
}
