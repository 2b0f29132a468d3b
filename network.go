package millrace

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/target"
)

// network is a server's protocols and ports. It is used under the server's lock.
type network struct {
	server   *Server
	places   []place
	fabric   engine.Fabric
	named    bool // the user chose the protocols
	ports    map[string]uint16
	services []*service
}

// service is one protocol, which starts with the first volume that it can serve.
type service struct {
	*protocol.Protocol
	target    *protocol.Server
	listeners []listener
	skipped   bool // its port was taken, and the user had not asked for it
}

type listener struct {
	*engine.Listener
	bound    netip.Addr
	bindings []protocol.Binding
}

func newNetwork(config *Config, server *Server) (*network, error) {
	n := &network{server: server, named: len(config.Protocols) > 0, ports: map[string]uint16{}}
	var err error
	if n.fabric, err = engine.ParseFabric(config.Fabric); err != nil {
		return nil, blame(err, "fabric")
	}
	for i, name := range config.Protocols {
		if err := checkProtocol(name); err != nil {
			return nil, blame(err, "protocols", i)
		}
	}
	for _, p := range protocols {
		if !n.named || slices.Contains(config.Protocols, p.Name) {
			n.services = append(n.services, &service{Protocol: p})
		}
	}
	for name, port := range config.Ports {
		if _, _, unknown := bindingOf(name); unknown != nil {
			if err := checkProtocol(name); err != nil {
				return nil, blame(err, "ports", name)
			}
		}
		if n.ports[name] = uint16(port); port < 0 || port > 65535 {
			return nil, blame(fmt.Errorf("%d is not a port: choose 1 to 65535, or 0 for any free one", port), "ports", name)
		}
	}
	return n, nil
}

func (s *service) fits(export *target.Export) bool { return s.Folders == (export.Folder != "") }

// reaches reports whether some host could use an export through this protocol.
func (s *service) reaches(export *target.Export) bool {
	return s.target != nil && s.fits(export) && !export.Secrets.ShutOut(s.target.Authenticates) && (s.HostNames || !export.Rules.NeedsName())
}

// prepare starts the protocols that can serve an export, and lets them check it.
func (n *network) prepare(export *target.Export) error {
	fitting := 0
	for _, s := range n.services {
		if !s.fits(export) {
			continue
		}
		if fitting++; s.target == nil {
			started, err := s.Serve(n.server.engine, n.server.catalog)
			if err != nil {
				return err
			}
			s.target = &started
		}
		if s.target.Prepare != nil {
			if err := s.target.Prepare(export); err != nil {
				return err
			}
		}
	}
	if fitting == 0 {
		return fmt.Errorf("none of the chosen protocols can serve %s: folders need nfs, and disks any other", export.Name)
	}
	if !slices.ContainsFunc(n.services, func(s *service) bool { return s.reaches(export) }) {
		n.server.log.Warn("no host can connect: none of the volume's protocols can check its name rules or secrets", "volume", export.Name)
	}
	return nil
}

// releaser returns what tells the protocols that an export is gone. That needs no lock, and for a folder may block.
func (n *network) releaser(name string) func() error {
	var calls []func(string) error
	for _, s := range n.services {
		if s.target != nil && s.target.Release != nil {
			calls = append(calls, s.target.Release)
		}
	}
	return func() (err error) {
		for _, release := range calls {
			err = errors.Join(err, release(name))
		}
		return err
	}
}

// listen makes the protocols that have started listen on places and nowhere else. It returns the optional
// places that the machine lacks. After an error, the ports are as they were.
func (n *network) listen(places []place) ([]Gap, error) {
	var fresh []*service
	for _, s := range n.services {
		if s.target != nil && len(s.listeners) == 0 && !s.skipped {
			fresh = append(fresh, s)
		}
	}
	gaps, err := n.move(places, fresh)
	if err != nil {
		for _, s := range n.services {
			if slices.Contains(fresh, s) {
				s.closeListeners(nil)
				s.skipped = false
			} else if _, err := n.openAll(s, n.places); err != nil {
				n.server.log.Error("a port was lost", "cause", err)
			}
		}
		return nil, err
	}
	n.places = places
	return gaps, nil
}

func (n *network) move(places []place, fresh []*service) (gaps []Gap, err error) {
	var taken []error
	for _, s := range n.services {
		missing, err := n.openAll(s, places)
		switch {
		case err == nil:
			gaps = append(gaps, missing...)
		case n.named || !slices.Contains(fresh, s) || !errors.Is(err, unix.EADDRINUSE):
			return nil, err
		default:
			s.closeListeners(nil)
			s.skipped, taken = true, append(taken, err)
		}
	}
	if len(taken) > 0 && len(taken) == len(fresh) {
		return nil, taken[0]
	}
	for _, err := range taken {
		n.server.log.Warn("protocol skipped", "cause", err)
	}
	slices.SortStableFunc(gaps, func(a, b Gap) int { return strings.Compare(a.Address, b.Address) })
	return slices.CompactFunc(gaps, func(a, b Gap) bool { return a.Address == b.Address }), nil
}

// openAll closes before it opens, since a wildcard and an address that it covers cannot share a port.
func (n *network) openAll(s *service, places []place) (gaps []Gap, err error) {
	if s.target == nil || s.skipped {
		return nil, nil
	}
	s.closeListeners(places)
	for _, p := range places {
		if slices.ContainsFunc(s.listeners, func(l listener) bool { return l.bound == p.address }) {
			continue
		}
		switch err := n.open(s, p.address); {
		case err == nil:
		case p.optional && (errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, rdma.ErrNoDevice)):
			gaps = append(gaps, Gap{Address: p.address.String(), Cause: err.Error()})
		default:
			return nil, blame(err, "listen", p.index)
		}
	}
	return gaps, nil
}

func (s *service) closeListeners(except []place) {
	s.listeners = slices.DeleteFunc(s.listeners, func(l listener) bool {
		kept := slices.ContainsFunc(except, func(p place) bool { return p.address == l.bound })
		if !kept {
			l.Close()
		}
		return !kept
	})
}

// portOf prefers a setting for the scheme. One for the protocol applies to the port of its TCP binding, if it has one.
func (n *network) portOf(p *protocol.Protocol, b protocol.Binding) uint16 {
	if port, ok := n.ports[b.Scheme]; ok {
		return port
	}
	if port, ok := n.ports[p.Name]; ok && (port == 0 || b.Port == p.Bindings[len(p.Bindings)-1].Port) {
		return port
	}
	return b.Port
}

// open opens all of a protocol's ports on one address, or none.
func (n *network) open(s *service, address netip.Addr) error {
	var opened []listener
	for rest := s.Bindings; len(rest) > 0; {
		port, shared := n.portOf(s.Protocol, rest[0]), 1
		if len(rest) > 1 && n.portOf(s.Protocol, rest[1]) == port && (port != 0 || rest[0].Port == rest[1].Port) {
			shared++
		}
		offered := engine.Service{Admit: n.server.catalog.Admit}
		for _, b := range rest[:shared] {
			if b.RDMA {
				offered.RDMA = s.target.RDMA
			} else {
				offered.TCP = s.target.TCP
			}
		}
		where := netip.AddrPortFrom(address, port)
		l, err := n.server.engine.Listen(where, n.fabric, offered)
		if err != nil {
			for _, l := range opened {
				l.Close()
			}
			return explainListen(s.Name, where, err)
		}
		opened, rest = append(opened, listener{l, address, rest[:shared]}), rest[shared:]
	}
	s.listeners = append(s.listeners, opened...)
	return nil
}

func explainListen(name string, where netip.AddrPort, err error) error {
	remedy := ""
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		switch err = errno; errno {
		case unix.EADDRINUSE:
			remedy = fmt.Sprintf(": stop what holds the port, or choose another with --port %s=N", name)
		case unix.EADDRNOTAVAIL:
			remedy = ": give --listen an address of this machine"
		case unix.EACCES:
			remedy = fmt.Sprintf(": choose a port above 1023 with --port %s=N", name)
		}
	}
	return fmt.Errorf("cannot serve %s on %s: %w%s", name, where, err, remedy)
}
