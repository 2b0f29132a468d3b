package millrace

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/target"
)

// network is a server's protocols and ports. It is used under the server's mutex.
type network struct {
	server    *Server
	addresses []netip.Addr
	fabric    engine.Fabric
	named     bool // the user chose the protocols
	ports     map[string]uint16
	services  []*service
}

// service is one protocol, which starts with the first volume that it can serve.
type service struct {
	*protocol.Protocol
	target    *protocol.Server
	listeners []listener
	tried     bool
}

type listener struct {
	*engine.Listener
	bindings []protocol.Binding
}

func newNetwork(config *Config, server *Server) (*network, error) {
	n := &network{server: server, named: len(config.Protocols) > 0, ports: map[string]uint16{}}
	var err error
	if n.fabric, err = engine.ParseFabric(config.Fabric); err != nil {
		return nil, err
	}
	if n.addresses, err = resolveListen(config.Listen); err != nil {
		return nil, err
	}
	for _, name := range config.Protocols {
		if err := checkProtocol(name); err != nil {
			return nil, err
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
				return nil, err
			}
		}
		if n.ports[name] = uint16(port); port < 0 || port > 65535 {
			return nil, fmt.Errorf("%d is not a port: choose 1 to 65535, or 0 for any free one", port)
		}
	}
	return n, nil
}

func resolveListen(words []string) ([]netip.Addr, error) {
	if len(words) == 0 {
		words = []string{"127.0.0.1"}
	}
	var addresses []netip.Addr
	for _, word := range words {
		if address, err := parseHost(word); err == nil {
			addresses = append(addresses, address)
			continue
		}
		if word == "*" {
			addresses = append(addresses, netip.IPv4Unspecified(), netip.IPv6Unspecified())
			continue
		}
		device, err := net.InterfaceByName(word)
		if err != nil {
			return nil, fmt.Errorf("cannot listen on %q: give an IP address without a port, * or an interface name", word)
		}
		own := usableAddresses(device.Addrs())
		if len(own) == 0 {
			return nil, fmt.Errorf("cannot listen on %s: it has no address", word)
		}
		addresses = append(addresses, own...)
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	addresses = slices.Compact(addresses)
	return slices.DeleteFunc(slices.Clone(addresses), func(a netip.Addr) bool {
		return slices.ContainsFunc(addresses, func(w netip.Addr) bool { return w != a && covers(w, a) })
	}), nil
}

func covers(wildcard, address netip.Addr) bool {
	return wildcard.IsUnspecified() && wildcard.Is4() == address.Is4()
}

// usableAddresses leaves out link-local addresses, which a peer cannot name without its own interface.
func usableAddresses(all []net.Addr, _ error) (addresses []netip.Addr) {
	for _, a := range all {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && !prefix.Addr().IsLinkLocalUnicast() {
			addresses = append(addresses, prefix.Addr())
		}
	}
	return addresses
}

func (s *service) fits(export *target.Export) bool { return s.Folders == (export.Folder != "") }

// prepare starts the protocols that can serve an export, and lets them check it.
func (n *network) prepare(export *target.Export) error {
	if i := slices.IndexFunc(n.addresses, func(a netip.Addr) bool { return !a.IsLoopback() }); i >= 0 && !export.Rules.AdmitsRemote() {
		return fmt.Errorf("listening on %s needs an address rule that says who may connect: add --allow with an address, a CIDR or any", n.addresses[i])
	}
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
	return nil
}

func (n *network) release(name string) {
	for _, s := range n.services {
		if s.target != nil && s.target.Release != nil {
			s.target.Release(name)
		}
	}
}

// listen opens the ports of the protocols that have started since the last call.
func (n *network) listen() error {
	var skipped []error
	opened := false
	for _, s := range n.services {
		if s.target == nil || s.tried {
			continue
		}
		err := n.open(s)
		switch {
		case err == nil:
			opened = true
		case n.named || !errors.Is(err, unix.EADDRINUSE):
			return err
		default:
			skipped = append(skipped, err)
		}
	}
	if len(skipped) > 0 && !opened {
		return skipped[0]
	}
	for _, s := range n.services {
		s.tried = s.target != nil
	}
	for _, err := range skipped {
		n.server.log.Warn("protocol skipped", "cause", err)
	}
	return nil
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

// open opens all of a protocol's ports, or none.
func (n *network) open(s *service) error {
	if len(s.listeners) > 0 {
		return nil
	}
	for _, address := range n.addresses {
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
				for _, opened := range s.listeners {
					opened.Close()
				}
				s.listeners = nil
				return explainListen(s.Name, where, err)
			}
			s.listeners, rest = append(s.listeners, listener{l, rest[:shared]}), rest[shared:]
		}
	}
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

func (n *network) close() (err error) {
	for _, s := range n.services {
		if s.target != nil && s.target.Close != nil {
			err = errors.Join(err, s.target.Close())
		}
	}
	return err
}
