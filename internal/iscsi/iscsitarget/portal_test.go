package iscsitarget

import (
	"net/netip"
	"testing"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// A zone names one of the server's interfaces, and means nothing to a host.
func TestAPortalHasNoZone(t *testing.T) {
	rules, err := access.Parse([]string{"fe80::/64"})
	if err != nil {
		t.Fatal(err)
	}
	catalog := target.NewCatalog("test", "")
	catalog.Publish(&target.Export{Name: "disk", Rules: rules})
	peer := access.Peer{Local: netip.MustParseAddrPort("[fe80::1%eth0]:3260"), Remote: netip.MustParseAddrPort("[fe80::2%eth0]:50000")}
	s := &session{server: &server{catalog: catalog}, endpoint: &engine.Endpoint{Peer: peer}, caller: target.Caller{Peer: peer, Protocol: "iscsi"}}
	var listed iscsi.Text
	if s.listTargets("All", &listed); listed.Get("TargetAddress") != "[fe80::1]:3260,1" {
		t.Errorf("got %v", listed)
	}
}
