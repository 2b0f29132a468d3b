package nfsserver

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
)

var errSuperseded = fmt.Errorf("%w: its host has moved to another", engine.ErrFinished)

type writeKey struct {
	host   netip.Addr
	xid    uint32
	handle folder.Handle
	offset uint64
}

// queuedWrites knows the writes that wait for a worker. A host that repeats one on another connection has
// given up the first, which may still look alive from here, and whose writes must not land after their retries.
type queuedWrites struct {
	count atomic.Int32
	mu    sync.Mutex
	on    map[writeKey]*connection
}

func (r *request) writeKey() writeKey {
	return writeKey{r.conn.endpoint.Peer.Remote.Addr(), r.XID, r.handle, r.write.Offset}
}

// supersede cancels the writes of the connection on which r was first sent, if it is a repetition.
func (q *queuedWrites) supersede(r *request) {
	if q.count.Load() == 0 {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if old := q.on[r.writeKey()]; old != nil && old != r.conn {
		old.endpoint.End(errSuperseded)
		old.closed.Store(true)
	}
}

func (q *queuedWrites) add(r *request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.on == nil {
		q.on = map[writeKey]*connection{}
	}
	q.on[r.writeKey()] = r.conn
	q.count.Store(int32(len(q.on)))
}

func (q *queuedWrites) remove(done []*request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range done {
		if key := r.writeKey(); q.on[key] == r.conn {
			delete(q.on, key)
		}
	}
	q.count.Store(int32(len(q.on)))
}
