// Package scsitarget presents a catalog's disks as SCSI logical units (SPC-4, SBC-3), for any transport.
//
// A Nexus is one host's session. It has one Queue per connection, which with its Tasks belongs to that
// connection's loop.
package scsitarget

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

var be = binary.BigEndian

// maxLUNs bounds the logical units of one target.
const maxLUNs = 1024

// errReplaced ends a session whose host has logged in again.
var errReplaced = fmt.Errorf("%w: the host logged in again", engine.ErrFinished)

// Server is one transport protocol's sessions.
type Server struct {
	catalog *target.Catalog
	tasks   []*fifo.FreeList[Task] // by vector

	mu       sync.Mutex
	sessions map[sessionKey]*Nexus
	// lostReserve has, by disk, the last host whose RESERVE(6) ended with its connection. It is told on its return.
	lostReserve map[uuid.UUID]reservation.Host
}

type sessionKey struct {
	export string
	host   reservation.Host
}

// NewServer returns a server without sessions.
func NewServer(e *engine.Engine, catalog *target.Catalog) *Server {
	s := &Server{catalog: catalog, sessions: map[sessionKey]*Nexus{}, lostReserve: map[uuid.UUID]reservation.Host{}}
	for range e.Vectors() {
		s.tasks = append(s.tasks, new(fifo.FreeList[Task]))
	}
	return s
}

// Nexus is an I_T nexus.
type Nexus struct {
	key        sessionKey
	attachment *target.Attachment
	ready      atomic.Bool // attachment is set
	attentions [maxLUNs]atomic.Uint32

	// Under the server's mutex:
	queues   map[*Queue]struct{}
	reserved map[*target.Disk]struct{} // those on which it may hold a RESERVE(6)
	copies   map[uint8]copyStatus
}

// Login opens q on an export, on its loop. With join it becomes part of the host's session, if there is
// one. Otherwise that session ends, and none of its writes can land after one of the new session.
func (q *Queue) Login(export string, caller target.Caller, join bool) (err error) {
	s, key := q.server, sessionKey{export, caller.ID}
	s.mu.Lock()
	old := s.sessions[key]
	var inherited []*target.Disk
	if join && old != nil && !old.attachment.Ended() {
		if q.lane, err = old.attachment.Join(q.endpoint); err == nil {
			q.nexus, old.queues[q] = old, struct{}{}
		}
		s.mu.Unlock()
		return err
	}
	n := &Nexus{key: key, queues: map[*Queue]struct{}{q: {}}, reserved: map[*target.Disk]struct{}{}, copies: map[uint8]copyStatus{}}
	if n.attachment, q.lane, err = s.catalog.Attach(export, caller, n, q.endpoint); err == nil {
		n.ready.Store(true)
		if q.nexus, s.sessions[key] = n, n; old != nil {
			old.attachment.End(errReplaced)
			inherited = s.takeReserved(old)
		}
		for _, disk := range n.attachment.Export().Disks {
			if disk != nil && s.lostReserve[disk.ID] == caller.ID {
				delete(s.lostReserve, disk.ID)
				n.raise(disk, scsi.NexusWasLost)
			}
		}
	}
	s.mu.Unlock()
	q.release(inherited) // here, so that it comes before any RESERVE(6) of the new session
	return err
}

// takeReserved hands over the duty to release a session's RESERVE(6)s.
func (s *Server) takeReserved(n *Nexus) []*target.Disk {
	disks := slices.Collect(maps.Keys(n.reserved))
	clear(n.reserved)
	for _, disk := range disks {
		if disk.Reservations().Legacy == n.key.host {
			s.lostReserve[disk.ID] = n.key.host
		}
	}
	return disks
}

func (q *Queue) release(disks []*target.Disk) {
	for _, disk := range disks {
		command := &reservation.Command{Action: reservation.LegacyRelease}
		// It fails only where the host holds nothing.
		q.lane.Submit(disk, &target.Op{Kind: target.Reserve, Reservation: command, Done: engine.CompleterFunc(func(error) {})})
	}
}

// Leave takes q out of its session, which ends with its last queue. It may be called again.
func (q *Queue) Leave() {
	s, n := q.server, q.nexus
	if n == nil {
		return
	}
	var reserved []*target.Disk
	s.mu.Lock()
	if delete(n.queues, q); len(n.queues) == 0 {
		n.attachment.Fence()
		if reserved = s.takeReserved(n); s.sessions[n.key] == n {
			delete(s.sessions, n.key)
		}
	}
	s.mu.Unlock()
	q.release(reserved)
}

// EndSessions ends every session with q's target, its own included, as a cold reset does.
func (q *Queue) EndSessions() {
	q.server.mu.Lock()
	defer q.server.mu.Unlock()
	for key, n := range q.server.sessions {
		if key.export == q.nexus.key.export {
			n.attachment.End(errors.New("a host asked for a cold reset"))
		}
	}
}

func (n *Nexus) disks() []*target.Disk {
	disks := n.attachment.Export().Disks
	return disks[:min(len(disks), maxLUNs)]
}

func (n *Nexus) disk(lun scsi.LUN) *target.Disk {
	if index := lun.Index(); index < maxLUNs {
		return n.attachment.Export().Disk(index)
	}
	return nil
}
