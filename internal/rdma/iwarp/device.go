// Package iwarp is RDMA in software: MPA, DDP and RDMAP (RFC 5044, 6581, 5041, 5040) with immediate data
// (RFC 7306), on ordinary TCP sockets.
package iwarp

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

const maxReads = 128

// device has no state: every software connection is on the same one.
type device struct{}

func (device) Caps() rdma.Caps {
	return rdma.Caps{
		Name: "software", Software: true, Immediate: true, Invalidates: true, WaitsForReceive: true,
		Vectors: 1 << 10, MaxCQ: 1 << 20, MaxSRQ: 1 << 16, MaxQueue: 1 << 16, MaxReads: maxReads,
	}
}

func (device) NewDomain() (rdma.Domain, error) {
	d := &domain{}
	d.regions.Store(&map[uint32]*region{})
	return d, nil
}

func (device) NewCQ(_ *reactor.Loop, _, entries int, poll func()) (rdma.CQ, error) {
	return &cq{capacity: entries, poll: poll}, nil
}

// domain holds the regions that peers may address. QPs on any loop read the map, so it is replaced whole.
type domain struct {
	mu      sync.Mutex
	regions atomic.Pointer[map[uint32]*region]
}

// regionKeyBit tells the key of a region from that of a binding.
const regionKeyBit = 1 << 31

type region struct {
	domain *domain
	key    uint32
	memory []byte
	access rdma.Access
}

func (d *domain) Register(memory []byte, access rdma.Access) (rdma.Region, error) {
	r := &region{domain: d, memory: memory, access: access}
	if access != 0 {
		d.update(func(regions map[uint32]*region) {
			for r.key == 0 || regions[r.key] != nil {
				var random [4]byte
				_, _ = rand.Read(random[:]) // never fails
				r.key = binary.BigEndian.Uint32(random[:]) | regionKeyBit
			}
			regions[r.key] = r
		})
	}
	return r, nil
}

func (d *domain) update(change func(map[uint32]*region)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	regions := maps.Clone(*d.regions.Load())
	change(regions)
	d.regions.Store(&regions)
}

func (*domain) NewSRQ(int) (rdma.SRQ, error) { return &receiveQueue{}, nil }
func (*domain) Close()                       {}

func (r *region) LocalKey() uint32 { return r.key }

// Remote uses offsets as addresses, so that a peer learns nothing of this process's layout.
func (r *region) Remote() rdma.Remote { return rdma.Remote{Key: r.key, Length: uint32(len(r.memory))} }

func (r *region) Close() {
	r.domain.update(func(regions map[uint32]*region) { delete(regions, r.key) })
}

type receive struct {
	id     uint64
	buffer []byte
}

// receiveQueue is an SRQ or a QP's own queue. A QP that finds it empty stops reading until the next post.
type receiveQueue struct {
	posted  []receive // a stack: the buffer that is reused soonest keeps the fewest pages in memory
	own     fifo.Queue[receive]
	shared  bool
	starved []*qp
}

func (q *receiveQueue) Start(*reactor.Loop) { q.shared = true }
func (*receiveQueue) Close()                {}

func (q *receiveQueue) PostReceive(id uint64, buffer rdma.Local) {
	if q.shared {
		q.posted = append(q.posted, receive{id, buffer.Bytes})
	} else {
		q.own.Push(receive{id, buffer.Bytes})
	}
	if len(q.starved) > 0 {
		for _, waiting := range q.starved {
			waiting.stream.Resume()
		}
		q.starved = nil
	}
}

func (q *receiveQueue) take(into *receive) bool {
	if last := len(q.posted) - 1; last >= 0 {
		*into, q.posted = q.posted[last], q.posted[:last]
		return true
	}
	if q.own.Len() > 0 {
		*into = q.own.Pop()
		return true
	}
	return false
}

// cq is a completion queue. It is filled on its consumer's loop, so there is nothing to arm.
type cq struct {
	entries  []rdma.Completion
	next     int // the first entry not yet polled
	capacity int
	poll     func()
}

// add returns a new entry, or nil if the queue has overrun.
func (c *cq) add() *rdma.Completion {
	if c.pending() >= c.capacity {
		return nil
	}
	if c.next > 0 && len(c.entries) == cap(c.entries) {
		c.entries, c.next = c.entries[:copy(c.entries, c.entries[c.next:])], 0
	}
	c.entries = append(c.entries, rdma.Completion{})
	return &c.entries[len(c.entries)-1]
}

func (c *cq) pending() int { return len(c.entries) - c.next }

// offer lets the consumer poll now, while messages can still be read where the socket put them.
func (c *cq) offer() {
	if c.pending() > 0 {
		c.poll()
	}
}

// detach copies a QP's unpolled messages out of memory that is about to be reused.
func (c *cq) detach(from *qp) {
	for i := c.next; i < len(c.entries); i++ {
		if entry := &c.entries[i]; entry.QP == from.number && entry.Message != nil {
			entry.Message = bytes.Clone(entry.Message)
		}
	}
}

func (c *cq) Poll(into []rdma.Completion) int {
	n := copy(into, c.entries[c.next:])
	if c.next += n; c.next == len(c.entries) {
		c.entries, c.next = c.entries[:0], 0
	}
	return n
}

func (*cq) Arm()   {}
func (*cq) Close() {}
