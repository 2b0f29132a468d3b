package nvmetarget

import (
	"net/netip"
	"testing"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/target"
)

// A zone names one of the server's interfaces, and means nothing to a host.
func TestADiscoveryEntryHasNoZone(t *testing.T) {
	rules, err := access.Parse([]string{"fe80::/64"})
	if err != nil {
		t.Fatal(err)
	}
	catalog := target.NewCatalog("test", "")
	catalog.Publish(&target.Export{Name: "disk", Rules: rules})
	peer := access.Peer{Local: netip.MustParseAddrPort("[fe80::1%eth0]:4420"), Remote: netip.MustParseAddrPort("[fe80::2%eth0]:50000")}
	c := &controller{server: &server{catalog: catalog}, admin: &queue{transport: &rdmaQueue{}}, caller: target.Caller{Peer: peer, Protocol: "nvme+rdma"}}
	const headerSize, ipv6 = 1024, 2
	var entry nvme.DiscoveryEntry
	err = nvme.Unmarshal(c.discoveryLog()[headerSize:], &entry)
	if address := nvme.Text(entry.Address[:]); err != nil || address != "fe80::1" || entry.Family != ipv6 {
		t.Errorf("got %q in family %d: %v", address, entry.Family, err)
	}
}
