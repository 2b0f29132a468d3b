// Package access decides who may reach a volume.
package access

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
)

// UnknownUser is the owner of a connection that does not come from a local socket.
const UnknownUser = -1

// Peer is what the system, rather than the peer itself, says about a connection.
type Peer struct {
	Local, Remote netip.AddrPort
	User          int // who owns the other end of a loopback socket
}

// ErrDenied is the cause of every refusal.
var ErrDenied = errors.New("access denied")

// Rules is an immutable set of rules. The zero value admits root and this user, over loopback.
type Rules struct {
	networks []netip.Prefix
	names    []string
}

// Parse reads rules: addresses, CIDRs, host NQNs, initiator names, or "any".
func Parse(rules []string) (Rules, error) {
	var r Rules
	for _, rule := range rules {
		rule = strings.TrimSpace(rule)
		kind, rest, _ := strings.Cut(rule, ".")
		switch kind = strings.ToLower(kind); {
		case rule == "any":
			r.networks = append(r.networks, netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0"))
		case rest != "" && slices.Contains([]string{"nqn", "iqn", "eui", "naa"}, kind):
			r.names = append(r.names, canonicalName(rule))
		default:
			network, err := parseNetwork(rule)
			if err != nil {
				return Rules{}, fmt.Errorf("cannot allow %q: give an address, a CIDR such as 10.0.0.0/24, a host NQN, an initiator IQN, or any", rule)
			}
			r.networks = append(r.networks, network)
		}
	}
	return r, nil
}

func parseNetwork(rule string) (netip.Prefix, error) {
	if address, err := netip.ParseAddr(rule); err == nil {
		address = address.WithZone("").Unmap()
		return address.Prefix(address.BitLen())
	}
	network, err := netip.ParsePrefix(rule)
	if err == nil && network.Addr().Is4In6() && network.Bits() >= 96 {
		return network.Addr().Unmap().Prefix(network.Bits() - 96)
	}
	return network, err
}

// canonicalName folds the case of iSCSI names (RFC 3722). NQNs are compared exactly.
func canonicalName(name string) string {
	if strings.HasPrefix(name, "nqn.") {
		return name
	}
	return strings.ToLower(name)
}

// AdmitsRemote reports whether any peer beyond loopback could pass.
func (r Rules) AdmitsRemote() bool { return len(r.networks) > 0 }

// NeedsName reports whether a peer without a name can never pass.
func (r Rules) NeedsName() bool { return len(r.names) > 0 }

// CheckAddress applies the address rules alone, before a peer has said who it is.
func (r Rules) CheckAddress(peer Peer) error {
	address := peer.Remote.Addr().WithZone("").Unmap()
	switch {
	case slices.ContainsFunc(r.networks, func(n netip.Prefix) bool { return n.Contains(address) }):
		return nil
	case r.AdmitsRemote() || !address.IsLoopback():
		return fmt.Errorf("%w: no rule allows the address %s", ErrDenied, address)
	case peer.User != 0 && peer.User != os.Geteuid():
		return fmt.Errorf("%w: without an address rule, only root and the serving user are admitted", ErrDenied)
	}
	return nil
}

// Check applies all rules. The name is the peer's NQN or IQN, or empty if its protocol carries none.
func (r Rules) Check(peer Peer, name string) error {
	if err := r.CheckAddress(peer); err != nil {
		return err
	}
	if r.NeedsName() && name == "" {
		return fmt.Errorf("%w: the rules ask for a name, and this host or its protocol gives none", ErrDenied)
	}
	if r.NeedsName() && !slices.Contains(r.names, canonicalName(name)) {
		return fmt.Errorf("%w: no rule allows the name %q", ErrDenied, name)
	}
	return nil
}
