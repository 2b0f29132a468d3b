package millrace

import (
	"fmt"
	"slices"
	"strings"

	"github.com/millrace-storage/millrace/internal/protocol"
)

// protocolOrder is the order in which protocols are started and listed.
var protocolOrder = []string{"nvme", "rnbd", "srp", "iscsi", "nfs"}

// protocols is filled at start-up, by one file per protocol.
var protocols []*protocol.Protocol

func register(p *protocol.Protocol) {
	protocols = append(protocols, p)
	slices.SortFunc(protocols, func(a, b *protocol.Protocol) int {
		return slices.Index(protocolOrder, a.Name) - slices.Index(protocolOrder, b.Name)
	})
}

// Protocols returns the names that Config.Protocols takes.
func Protocols() (names []string) {
	for _, p := range protocols {
		names = append(names, p.Name)
	}
	return names
}

func checkProtocol(name string) error {
	if !slices.Contains(Protocols(), name) {
		return fmt.Errorf("unknown protocol %q: choose from %s", name, strings.Join(Protocols(), ", "))
	}
	return nil
}

func bindingOf(scheme string) (*protocol.Protocol, protocol.Binding, error) {
	var schemes []string
	for _, p := range protocols {
		for _, b := range p.Bindings {
			if b.Scheme == scheme {
				return p, b, nil
			}
			schemes = append(schemes, b.Scheme+"://")
		}
	}
	return nil, protocol.Binding{}, fmt.Errorf("unknown scheme %q: choose from %s", scheme, strings.Join(schemes, ", "))
}
