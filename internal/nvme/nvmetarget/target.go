// Package nvmetarget serves a catalog's disks as NVMe subsystems, over RDMA and TCP.
//
// A queue is one connection, and belongs to that connection's loop. A controller belongs to its admin
// queue's loop, apart from what its mutex guards.
package nvmetarget

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/target"
)

// Limits that controllers advertise.
const (
	maxQueueSize  = 1024
	maxIOQueues   = 1024
	maxInCapsule  = 8 << 10
	maxTransfer   = engine.MaxBuffer
	maxFusedBytes = 64 << 10
	maxNamespaces = 1024
	maxEvents     = 4
)

type server struct {
	catalog  *target.Catalog
	commands []*fifo.FreeList[command] // by vector

	mu          sync.Mutex
	controllers map[uint16]*controller
	lastID      uint16
}

// Serve implements protocol.Protocol.
func Serve(e *engine.Engine, catalog *target.Catalog) (protocol.Server, error) {
	// A random start makes it unlikely that a host confuses a controller with one from before a restart.
	s := &server{catalog: catalog, controllers: map[uint16]*controller{}, lastID: rand.N[uint16](nvme.MaxControllerID)}
	for range e.Vectors() {
		s.commands = append(s.commands, new(fifo.FreeList[command]))
	}
	return protocol.Server{Authenticates: authenticates, RDMA: s.acceptRDMA, TCP: s.acceptTCP, ConnectLine: s.connectLine}, nil
}

func (s *server) nqn(export string) string { return s.catalog.QualifiedName("nqn", export) }

func (s *server) connectLine(scheme string, export *target.Export, address netip.Addr, ports map[string]uint16) string {
	return fmt.Sprintf("nvme connect -t %s -a %s -s %d -n %s", strings.TrimPrefix(scheme, "nvme+"), address, ports[scheme], s.nqn(export.Name)) +
		keyOptions(export.Secrets)
}

// register gives c a free id. Ids are reused as late as possible.
func (s *server) register(c *controller) bool {
	first, count := c.idRange()
	s.mu.Lock()
	defer s.mu.Unlock()
	for range count {
		s.lastID = s.lastID%nvme.MaxControllerID + 1
		if id := first + s.lastID%count; s.controllers[id] == nil {
			c.id, s.controllers[id] = id, c
			return true
		}
	}
	return false
}

// idRange returns the ids that c may have. Hosts refuse two controllers of a subsystem with one id, so the
// gateways of a shared volume divide them by their seats.
func (c *controller) idRange() (first, count uint16) {
	for _, disk := range c.disks() {
		if disk != nil && disk.Shared != nil {
			seat, seats := disk.Shared.Seat()
			each := nvme.MaxControllerID / seats
			return uint16(1 + seat*each), uint16(each)
		}
	}
	return 1, nvme.MaxControllerID
}

func (s *server) unregister(c *controller) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.controllers, c.id)
}

func (s *server) lookup(id uint16) *controller {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.controllers[id]
}
