// Package iscsitarget serves a catalog's exports as iSCSI targets, over TCP and iSER. A session has one
// connection, and belongs to that connection's loop.
package iscsitarget

import (
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/scsi/scsitarget"
	"github.com/millrace-storage/millrace/internal/target"
)

// portalGroup is the tag of the one group that all addresses belong to.
const portalGroup = 1

type server struct {
	catalog  *target.Catalog
	scsi     *scsitarget.Server
	sessions atomic.Uint32 // begun so far
}

// Serve implements protocol.Protocol.
func Serve(e *engine.Engine, catalog *target.Catalog) (protocol.Server, error) {
	s := &server{catalog: catalog, scsi: scsitarget.NewServer(e, catalog)}
	return protocol.Server{Authenticates: authenticates, RDMA: s.acceptRDMA, TCP: s.acceptTCP, ConnectLine: s.connectLine}, nil
}

func (s *server) iqn(export string) string { return s.catalog.QualifiedName("iqn", export) }

// connectLine leaves credentials to the variables that Millrace's own initiator reads.
func (s *server) connectLine(scheme string, export *target.Export, address netip.Addr, ports map[string]uint16) string {
	portal, iface := netip.AddrPortFrom(address.WithZone(""), ports[scheme]).String(), "default"
	if address.Is6() {
		portal = "'" + portal + "'"
	}
	if scheme == "iser" {
		iface = "iser"
	}
	node := fmt.Sprintf("iscsiadm -m node -T %s -p %s -I %s", s.iqn(export.Name), portal, iface)
	line := node + " -o new && "
	if export.Secrets.CHAPSecret != "" {
		const auth = " -n node.session.auth."
		line += node + " -o update" + auth + "authmethod -v CHAP" +
			auth + `username -v "$MILLRACE_CHAP_USER"` + auth + `password -v "$MILLRACE_CHAP_SECRET"`
		if export.Secrets.MutualCHAPSecret != "" {
			line += auth + `username_in -v "$MILLRACE_MUTUAL_CHAP_USER"` + auth + `password_in -v "$MILLRACE_MUTUAL_CHAP_SECRET"`
		}
		line += " && "
	}
	return line + node + " --login"
}
