package rnbd

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/rtrs"
	"github.com/millrace-storage/millrace/internal/target"
)

// maxBlockSize is the largest that an open reply can state.
const maxBlockSize = 32 << 10

type server struct {
	catalog *target.Catalog

	// mu guards all sessions and devices. I/O takes it only for a connection's first use of a device.
	mu      sync.Mutex
	writers map[*target.Disk]int
	lastID  uint32 // ids are not reused, so that a stale one never names another device
}

// session is one client's open devices.
type session struct {
	*server
	transport *rtrs.ServerSession
	host      reservation.Host
	devices   map[uint32]*device
}

// device is a volume that a session has open.
type device struct {
	session *session
	id      uint32
	name    string
	mode    accessMode
	disk    *target.Disk

	attachment *target.Attachment // replaced if all connections that had used it are gone
	users      map[*connection]struct{}
}

// Serve implements protocol.Protocol.
func Serve(e *engine.Engine, catalog *target.Catalog) (protocol.Server, error) {
	s := &server{catalog: catalog, writers: map[*target.Disk]int{}, lastID: rand.Uint32()}
	transport := rtrs.NewServer(e, func(transport *rtrs.ServerSession) rtrs.SessionHandler {
		return &session{server: s, transport: transport, host: reservation.Host("rnbd:" + uuid.NewString()), devices: map[uint32]*device{}}
	})
	return protocol.Server{RDMA: transport.Accept, ConnectLine: connectLine}, nil
}

// connectLine gives each host and volume a session of its own, since Linux reuses a session by its name alone.
// Linux applies dest_port only to the paths that follow it.
func connectLine(scheme string, export *target.Export, address netip.Addr, ports map[string]uint16) string {
	suffix := strings.NewReplacer(".", "_", ":", "_", "%", "_").Replace(fmt.Sprint(address, "-", ports[scheme], "-", export.Name))
	return fmt.Sprintf(`echo "sessname=$(uname -n | tr . _)-%s dest_port=%d path=ip:%s device_path=%s%s" > /sys/class/rnbd-client/ctl/map_device`,
		suffix, ports[scheme], address, export.Name, modeOption(export.Disk(0)))
}

func modeOption(disk *target.Disk) string {
	if disk != nil && disk.ReadOnly {
		return " access_mode=ro"
	}
	return ""
}

// Join implements rtrs.SessionHandler.
func (s *session) Join(conn *engine.Conn) rtrs.ConnHandler {
	return &connection{session: s, conn: conn, handles: map[uint32]*handle{}}
}

// Closed implements rtrs.SessionHandler.
func (s *session) Closed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range s.devices {
		d.close()
	}
}

// open returns the device that the session already has under that name, as Linux does, or a new one. The
// name is only ever looked up in the catalog.
func (s *session) open(c *connection, request openRequest) (*device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := strings.TrimLeft(request.name, "/")
	for _, d := range s.devices {
		if d.name == name {
			if _, err := d.join(c); !errors.Is(err, target.ErrNotFound) {
				return d, err
			}
			d.close()
		}
	}
	s.lastID++
	d := &device{session: s, id: s.lastID, name: name, mode: request.mode, users: map[*connection]struct{}{}}
	lane, err := d.attach(c)
	if err != nil {
		return nil, err
	}
	if err := d.checkMode(); err != nil {
		lane.Close()
		return nil, err
	}
	if s.devices[d.id] = d; d.mode != readOnly {
		s.writers[d.disk]++
	}
	d.use(c, lane)
	return d, nil
}

func (d *device) checkMode() error {
	switch writers := d.session.writers[d.disk]; {
	case d.disk.BlockSize > maxBlockSize:
		return fmt.Errorf("RNBD cannot describe blocks of %d bytes: %w", d.disk.BlockSize, unix.EINVAL)
	case d.mode == readOnly:
		return nil
	case d.disk.ReadOnly:
		return fmt.Errorf("%w: %w", target.ErrReadOnly, unix.EACCES)
	case d.mode == readWrite && writers > 0 || writers > 1:
		return fmt.Errorf("access mode %s does not allow for the %d writers that it has: %w", modeNames[d.mode], writers, unix.EPERM)
	}
	return nil
}

// attach admits the session to the volume, which must be the one that it had before, if any.
func (d *device) attach(c *connection) (*target.Lane, error) {
	caller := target.Caller{Peer: c.conn.Peer, Protocol: "rnbd", ID: d.session.host}
	attachment, lane, err := d.session.catalog.Attach(d.name, caller, d, &c.conn.Endpoint)
	if err != nil {
		return nil, err
	}
	disk := attachment.Export().Disk(0)
	if disk == nil || d.disk != nil && disk != d.disk {
		lane.Close()
		return nil, target.ErrNotFound
	}
	if d.attachment = attachment; d.disk == nil {
		d.disk = disk
	}
	return lane, nil
}

// join returns a connection's handle on the device, on that connection's loop.
func (d *device) join(c *connection) (*handle, error) {
	if _, using := d.users[c]; using {
		return c.handles[d.id], nil
	}
	lane, err := d.attachment.Join(&c.conn.Endpoint)
	if errors.Is(err, target.ErrAborted) {
		lane, err = d.attach(c)
	}
	if err != nil {
		return nil, err
	}
	return d.use(c, lane), nil
}

func (d *device) use(c *connection, lane *target.Lane) *handle {
	h := &handle{d, lane}
	d.users[c], c.handles[d.id] = struct{}{}, h
	return h
}

// close stops the device's I/O at once, and has each connection give up its lane. The connections stay.
func (d *device) close() {
	s := d.session
	if s.devices[d.id] != d {
		return
	}
	delete(s.devices, d.id)
	d.attachment.Fence()
	if d.mode != readOnly {
		if s.writers[d.disk]--; s.writers[d.disk] == 0 {
			delete(s.writers, d.disk)
		}
	}
	for c := range d.users {
		c.conn.Vector.Post(reactor.Func(func() { c.drop(d.id) }))
	}
}

// Changed implements target.Listener.
func (d *device) Changed(change target.Change) {
	s := d.session
	switch change.Kind {
	case target.Resized:
		s.transport.Announce()
	case target.DisksChanged:
		s.mu.Lock()
		replaced := d.attachment.Export().Disk(0) != d.disk
		s.mu.Unlock()
		if replaced {
			d.Revoked(target.ErrRemoved)
		}
	case target.ReservationChanged, target.DiskReset: // RNBD cannot say
	}
}

// Revoked implements target.Revoker. The session ends only with its last device: Linux's client would fail
// the I/O of the others.
func (d *device) Revoked(cause error) {
	s := d.session
	s.mu.Lock()
	d.close()
	empty := len(s.devices) == 0
	s.mu.Unlock()
	if empty {
		s.transport.End(cause)
	}
}
