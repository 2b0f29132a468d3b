// Package protocol is how a storage protocol presents itself to the library.
package protocol

import (
	"context"
	"net/netip"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/target"
)

// Binding is a protocol on one kind of transport. Bindings with the same port share a listener.
type Binding struct {
	Scheme string
	Port   uint16
	RDMA   bool
	// LinuxNeedsCard says that Linux cannot use it on the software fabric, so no line is printed for that.
	LinuxNeedsCard bool
}

// Protocol is both ends of one protocol.
type Protocol struct {
	Name     string
	Bindings []Binding
	// Folders says that it serves folders rather than disks.
	Folders bool
	// HostNames says that its hosts give a name, which name rules need.
	HostNames bool

	Serve func(*engine.Engine, *target.Catalog) (Server, error)

	// Options names the URL query parameters that it takes besides the common ones.
	Options []string
	// QueuePerCore makes the default one event-driven queue per core, rather than one in all.
	QueuePerCore bool
	// NewDriver checks a URL. It does no I/O.
	NewDriver func(initiator.Target) (initiator.Driver, error)
	// List asks a server what it offers. It is nil for a protocol without discovery.
	List func(ctx context.Context, t initiator.Target, v *engine.Vector, route engine.Route) ([]initiator.Offer, error)
}

// Server is a protocol's target. A function is nil if the protocol has no use for it.
type Server struct {
	// RDMA and TCP are those of an engine.Service.
	RDMA func(*engine.Incoming)
	TCP  func(*engine.TCPConn) engine.TCPHandler
	// ConnectLine returns the shell command with which stock Linux uses an export, or "". Ports has the
	// port of each scheme that is served on the address. Names of exports and servers need no quoting.
	ConnectLine func(scheme string, export *target.Export, address netip.Addr, ports map[string]uint16) string
	// Authenticates is that of its target.Callers.
	Authenticates func(target.Secrets) bool
	// Prepare checks an export, and takes what it needs, before hosts can see it. It is called again, with
	// no Release between, when the export changes.
	Prepare func(*target.Export) error
	// Release follows the withdrawal of an export, once its hosts are gone. It flushes what Prepare took.
	Release func(name string) error
}
