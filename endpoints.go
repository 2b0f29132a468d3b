package millrace

import (
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/target"
)

// Endpoint is one way to reach one volume.
type Endpoint struct {
	Volume string `json:"volume"`
	Scheme string `json:"scheme"`
	URL    string `json:"url"`
	// Fabric is "tcp", "software", "hardware" or "hardware+software".
	Fabric string `json:"fabric"`
	// Connect is the shell command with which stock Linux uses it, if it can.
	Connect string `json:"connect,omitempty"`
}

// Endpoints lists every volume on every address, and on every protocol that its name rules and secrets leave open.
// A wildcard stands for each address that it covers.
func (s *Server) Endpoints() []Endpoint {
	view := s.view.Load()
	own := usableAddresses(net.InterfaceAddrs())
	exports, _ := s.catalog.Exports()
	var endpoints []Endpoint
	for _, export := range exports {
		for _, place := range view.places {
			bound := place.address
			addresses := slices.DeleteFunc(slices.Clone(own), func(a netip.Addr) bool { return !covers(bound, a) })
			if !bound.IsUnspecified() {
				addresses = []netip.Addr{bound}
			}
			for _, address := range addresses {
				for _, service := range view.services {
					endpoints = append(endpoints, service.endpoints(export, bound, address)...)
				}
			}
		}
	}
	return endpoints
}

// URL returns a volume's first endpoint of a scheme, or "".
func (s *Server) URL(scheme, volume string) string {
	for _, e := range s.Endpoints() {
		if e.Scheme == scheme && e.Volume == volume {
			return e.URL
		}
	}
	return ""
}

func (s *service) endpoints(export *target.Export, bound, address netip.Addr) (endpoints []Endpoint) {
	if !s.reaches(export) {
		return nil
	}
	ports := map[string]uint16{}
	for _, l := range s.listeners {
		for _, b := range l.bindings {
			if fabric := l.fabricOf(b); l.bound == bound && fabric != "" {
				ports[b.Scheme] = l.Address.Port()
				endpoints = append(endpoints, Endpoint{Volume: export.Name, Scheme: b.Scheme, URL: l.url(b, address, export.Name), Fabric: fabric})
			}
		}
	}
	for i, e := range endpoints {
		_, b, _ := bindingOf(e.Scheme) // it came from one
		if s.target.ConnectLine != nil && (!b.LinuxNeedsCard || e.Fabric != string(engine.Software)) {
			endpoints[i].Connect = s.target.ConnectLine(endpoints[i].Scheme, export, address, ports)
		}
	}
	return endpoints
}

func (l listener) fabricOf(b protocol.Binding) string {
	var names []string
	if b.RDMA {
		for _, fabric := range l.Fabrics {
			names = append(names, string(fabric))
		}
	} else if l.TCP {
		return "tcp"
	}
	return strings.Join(names, "+")
}

func (l listener) url(b protocol.Binding, address netip.Addr, name string) string {
	u := url.URL{Scheme: b.Scheme, Host: netip.AddrPortFrom(address, l.Address.Port()).String(), Path: "/" + name}
	u.Host = strings.TrimSuffix(u.Host, ":"+strconv.Itoa(int(b.Port)))
	if b.RDMA && address.IsLoopback() && !slices.Contains(l.Fabrics, engine.Software) {
		u.RawQuery = "fabric=hardware" // only a card listens, under a wildcard, and a client would try none on loopback
	}
	return u.String()
}
