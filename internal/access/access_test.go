package access

import (
	"net"
	"net/netip"
	"os"
	"testing"
)

func TestRules(t *testing.T) {
	stranger := os.Geteuid() + 1
	for _, c := range []struct {
		rules    []string
		address  string
		user     int
		name     string
		admitted bool
	}{
		{nil, "127.0.0.1", os.Geteuid(), "", true}, {nil, "::1", 0, "", true}, {nil, "127.0.0.1", stranger, "", false},
		{nil, "127.0.0.1", UnknownUser, "", false}, {nil, "192.0.2.1", 0, "", false},
		{[]string{"any"}, "2001:db8::1", UnknownUser, "", true}, {[]string{"192.0.2.9/24"}, "192.0.2.1", UnknownUser, "", true},
		{[]string{"192.0.2.0/24"}, "127.0.0.1", 0, "", false}, {[]string{"::ffff:192.0.2.1"}, "192.0.2.1", UnknownUser, "", true},
		{[]string{"2001:DB8:0::1"}, "2001:db8::1", UnknownUser, "", true}, {[]string{"fe80::/64"}, "fe80::1%eth0", UnknownUser, "", true},
		{[]string{"any", "iqn.2027-01.Example:A"}, "192.0.2.1", UnknownUser, "iqn.2027-01.example:a", true},
		{[]string{"any", "nqn.2027-01.example:A"}, "192.0.2.1", UnknownUser, "nqn.2027-01.example:a", false},
		{[]string{"any", "nqn.2027-01.example:a"}, "192.0.2.1", UnknownUser, "", false},
		{[]string{"nqn.2027-01.example:a"}, "192.0.2.1", UnknownUser, "nqn.2027-01.example:a", false},
	} {
		rules, err := Parse(c.rules)
		if err != nil {
			t.Fatal(err)
		}
		peer := Peer{Remote: netip.AddrPortFrom(netip.MustParseAddr(c.address), 1), User: c.user}
		if err := rules.Check(peer, c.name); (err == nil) != c.admitted {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestAClosedSocketHasNoOwner(t *testing.T) {
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			t.Fatal(err)
		}
		client, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		local, remote := netip.MustParseAddrPort(client.RemoteAddr().String()), netip.MustParseAddrPort(client.LocalAddr().String())
		open := Identify(local, remote).User
		_ = client.Close()
		if closed := Identify(local, remote).User; open != os.Geteuid() || closed != UnknownUser {
			t.Errorf("%s: user %d while open, and %d once closed", address, open, closed)
		}
		_ = listener.Close()
	}
}

func FuzzParse(f *testing.F) {
	f.Add("::ffff:10.0.0.0/104")
	f.Add("iqn.2027-01.example:a")
	f.Fuzz(func(t *testing.T, rule string) {
		if rules, err := Parse([]string{rule}); err == nil && len(rules.networks)+len(rules.names) == 0 {
			t.Fatalf("%q was dropped, which would change who is admitted", rule)
		}
	})
}
