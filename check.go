package millrace

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
)

// Port is a place where a server listens.
type Port struct {
	Protocol string
	Address  netip.AddrPort
}

// Check finds the faults in a configuration that show without opening any storage or port. It returns the
// ports that the chosen protocols would take, and the interfaces that are missing.
func (c Config) Check() (ports []Port, gaps []Gap, err error) {
	n, err := newNetwork(&c, nil)
	if err != nil {
		return nil, nil, err
	}
	if err := checkName("server", cmp.Or(c.Name, "default")); err != nil {
		return nil, nil, blame(err, "name")
	}
	if err := c.Engine.check(); err != nil {
		return nil, nil, err
	}
	l, err := planServer(&c, func(string) bool { return c.Patient })
	if err != nil {
		return nil, nil, err
	}
	for _, s := range n.services {
		numbers := map[uint16]bool{}
		for _, b := range s.Bindings {
			numbers[n.portOf(s.Protocol, b)] = true
		}
		for _, number := range slices.Sorted(maps.Keys(numbers)) {
			for _, p := range l.places {
				ports = append(ports, Port{s.Name, netip.AddrPortFrom(p.address, number)})
			}
		}
	}
	return ports, l.gaps, nil
}
