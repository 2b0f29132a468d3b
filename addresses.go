package millrace

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
)

// interfaceName matches what could name an interface, and not a mistyped address or one with a port.
var interfaceName = regexp.MustCompile(`^[A-Za-z_][^\s/:]{0,14}$`)

// place is an address to listen on, and the entry of Config.Listen that it came from.
type place struct {
	address netip.Addr
	index   int
	// optional says that it is a gap, and no error, while the machine lacks the address.
	optional bool
}

// resolveListen returns the places for Config.Listen, and the optional interfaces that have no address yet.
func resolveListen(words []string, optional func(word string) bool) (places []place, gaps []Gap, err error) {
	if len(words) == 0 {
		words = []string{"127.0.0.1"}
	}
	for i, word := range words {
		var addresses []netip.Addr
		if address, err := parseHost(word); err == nil {
			addresses = []netip.Addr{address}
		} else if word == "*" {
			addresses = []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
		} else if addresses, err = interfaceAddresses(word); err != nil {
			if !optional(word) || !interfaceName.MatchString(word) {
				return nil, nil, blame(err, "listen", i)
			}
			gaps = append(gaps, Gap{Address: word, Cause: err.Error()})
		}
		for _, address := range addresses {
			places = append(places, place{address, i, optional(word)})
		}
	}
	slices.SortStableFunc(places, func(a, b place) int { return a.address.Compare(b.address) })
	places = slices.CompactFunc(places, func(a, b place) bool { return a.address == b.address })
	return slices.DeleteFunc(slices.Clone(places), func(p place) bool {
		return slices.ContainsFunc(places, func(w place) bool { return w != p && covers(w.address, p.address) })
	}), gaps, nil
}

func interfaceAddresses(name string) ([]netip.Addr, error) {
	device, err := net.InterfaceByName(name)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %q: give an IP address without a port, * or an interface name", name)
	}
	own := usableAddresses(device.Addrs())
	if len(own) == 0 {
		return nil, fmt.Errorf("cannot listen on %s: it has no address", name)
	}
	return own, nil
}

// firstRemote returns an address or a missing interface that lies beyond loopback, or "".
func firstRemote(places []place, gaps []Gap) string {
	if i := slices.IndexFunc(places, func(p place) bool { return !p.address.IsLoopback() }); i >= 0 {
		return places[i].address.String()
	}
	if len(gaps) > 0 {
		return gaps[0].Address
	}
	return ""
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
