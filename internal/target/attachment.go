package target

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/reservation"
)

// Caller is a host that asks for an export.
type Caller struct {
	Peer     access.Peer
	Protocol string // its URL scheme
	// Name is the host's NQN or IQN, or empty if its protocol carries none.
	Name string
	// ID identifies the host to reservations. It starts with the protocol's name.
	ID reservation.Host
	// WantsFolder says that the protocol serves folders rather than disks.
	WantsFolder bool
	// Authenticates says that the protocol enforces the export's secrets for it. An export that has secrets
	// is closed to every caller that does not.
	Authenticates func(Secrets) bool
}

// ShutOut reports whether the secrets shut out a protocol, given which of them it can enforce.
func (s Secrets) ShutOut(authenticates func(Secrets) bool) bool {
	return s != (Secrets{}) && (authenticates == nil || !authenticates(s))
}

func (c *Caller) check(e *Export) error {
	if c.WantsFolder != (e.Folder != "") {
		return ErrNotFound
	}
	if e.Secrets.ShutOut(c.Authenticates) {
		return fmt.Errorf("%w: volume %s needs authentication, and has no secret for %s", access.ErrDenied, e.Name, c.Protocol)
	}
	return e.Rules.Check(c.Peer, c.Name)
}

// ChangeKind says what a host must be told.
type ChangeKind uint8

// The kinds of change.
const (
	DisksChanged ChangeKind = iota
	Resized
	ReservationChanged
	// DiskReset is for a protocol to announce when one host has reset a disk that others use.
	DiskReset
)

// Change is news for a host.
type Change struct {
	Kind  ChangeKind
	Disk  *Disk // nil for DisksChanged
	Event reservation.Event
}

// Listener is a protocol's session.
type Listener interface {
	// Changed is called on any goroutine, and must not block.
	Changed(Change)
}

// Revoker is a Listener whose connections carry other attachments too, and so should outlive this one.
type Revoker interface {
	// Revoked follows a Fence, when the export is no longer served to the host. It must not block, and must
	// lead to the closing of all lanes.
	Revoked(cause error)
}

// Attachment is one host's session with one export, over any number of connections. Its methods are safe
// for concurrent use, and may be called on a loop unless they say otherwise.
type Attachment struct {
	Caller
	Session  uint64 // counts up from 1
	catalog  *Catalog
	listener Listener
	export   atomic.Pointer[Export]
	ended    atomic.Bool
	gone     chan struct{}

	mu     sync.Mutex
	lanes  map[*Lane]struct{}
	closed Counters // of the lanes that have left
}

// Attach admits a host to an export, with a first lane on the connection that it asked on. It fails with
// ErrNotFound or access.ErrDenied. The attachment lasts until its last lane is closed.
func (c *Catalog) Attach(export string, caller Caller, listener Listener, endpoint *engine.Endpoint) (*Attachment, *Lane, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, err := c.exportFor(&caller, export)
	if err != nil {
		return nil, nil, err
	}
	c.sessions++
	a := &Attachment{Caller: caller, Session: c.sessions, catalog: c, listener: listener, gone: make(chan struct{})}
	a.export.Store(e)
	lane := &Lane{attachment: a, endpoint: endpoint}
	a.lanes = map[*Lane]struct{}{lane: {}}
	c.attachments[a] = struct{}{}
	return a, lane, nil
}

// Export returns the export as it is now.
func (a *Attachment) Export() *Export { return a.export.Load() }

// Join adds a lane for another connection of the same session, whose own address must be allowed too.
func (a *Attachment) Join(endpoint *engine.Endpoint) (*Lane, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.Export().Rules.Check(endpoint.Peer, a.Name); err != nil {
		return nil, err
	}
	if a.ended.Load() {
		return nil, ErrAborted
	}
	lane := &Lane{attachment: a, endpoint: endpoint}
	a.lanes[lane] = struct{}{}
	return lane, nil
}

// End closes all of the attachment's connections, without waiting. From the call on, none of its
// operations starts, and any that has started finishes before one that overlaps it. So the session that
// replaces it may be admitted at once.
func (a *Attachment) End(cause error) {
	for _, lane := range a.Fence() {
		lane.endpoint.End(cause)
	}
}

// Fence is End without closing the connections, for a protocol whose connections carry several attachments
// or must still say goodbye. It returns the lanes that are open.
func (a *Attachment) Fence() []*Lane {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ended.Store(true)
	return slices.Collect(maps.Keys(a.lanes))
}

// Ended reports whether the attachment has been ended or fenced.
func (a *Attachment) Ended() bool { return a.ended.Load() }

// Gone is closed when the last lane is.
func (a *Attachment) Gone() <-chan struct{} { return a.gone }

// moveTo switches to e if that admits the caller and the address of each connection. No Join slips between.
func (a *Attachment) moveTo(e *Export) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	for lane := range a.lanes {
		if e.Rules.CheckAddress(lane.endpoint.Peer) != nil {
			return false
		}
	}
	if a.check(e) != nil {
		return false
	}
	a.export.Store(e)
	return true
}

// Counters returns what the host has done, and its number of connections. Call it off the loops.
func (a *Attachment) Counters() (total Counters, connections int) {
	a.mu.Lock()
	total, lanes := a.closed, slices.Collect(maps.Keys(a.lanes))
	a.mu.Unlock()
	for _, lane := range lanes {
		lane.endpoint.Vector.Call(func() { total.Add(lane.Counters) })
	}
	return total, len(lanes)
}

// Close leaves the attachment: at the latest when the connection's handler is told that it closed.
// Operations under way still finish. It does nothing for a nil or closed lane.
func (l *Lane) Close() {
	if l == nil {
		return
	}
	a := l.attachment
	a.mu.Lock()
	_, open := a.lanes[l]
	if delete(a.lanes, l); open {
		a.closed.Add(l.Counters)
	}
	last := open && len(a.lanes) == 0
	if last {
		a.ended.Store(true)
	}
	a.mu.Unlock()
	if last {
		a.catalog.forget(a)
	}
}

func (c *Catalog) forget(a *Attachment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.attachments, a)
	if name := a.Export().Name; c.exports[name] != nil {
		total := c.departed[name]
		total.Add(a.closed)
		c.departed[name] = total
	}
	close(a.gone)
}
