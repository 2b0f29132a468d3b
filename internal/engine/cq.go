package engine

import (
	"fmt"
	"slices"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const (
	// sharedCQEntries is the least size of a pooled CQ, where the device allows it.
	sharedCQEntries = 8192
	// pollBudget bounds the completions of one CQ in one turn, so that other sources get theirs.
	pollBudget = 256
)

// A work request's ID is its kind, its connection's slot and generation, and a number: the sequence of a
// send, or the index of a receive buffer. On a failed completion nothing else can be trusted.
const (
	idSend           = 0 << 62
	idPrivateReceive = 1 << 62
	idSharedReceive  = 2 << 62
	idKindMask       = 3 << 62
	idSlotShift      = 42
	idSlotMask       = 1<<20 - 1
	idNumberBits     = 22
	idNumberMask     = 1<<idNumberBits - 1
	idGenerationMask = 1<<20 - 1
)

// station is a vector's presence on one device: its CQ pool and its SRQ. Changes happen under the
// vector's setupMu.
type station struct {
	vector *Vector
	device rdma.Device
	cqs    []*completionQueue
	srq    *receiveRing // set once, before the first connection that uses it is attached
}

// completionQueue is a CQ and the connections whose completions it carries.
type completionQueue struct {
	station            *station
	queue              rdma.CQ
	private            bool
	entries            int
	reserved, headroom int // under setupMu

	// On the loop:
	slots fifo.Table[slot]
	byQP  map[uint32]*Conn
	last  *Conn // the most recent hit in byQP
}

type slot struct {
	conn       *Conn
	generation uint32
}

func (v *Vector) station(device rdma.Device) *station {
	if v.stations[device] == nil {
		v.stations[device] = &station{vector: v, device: device}
	}
	return v.stations[device]
}

// reserve finds a CQ with room for need more entries, or adds one: not every card can resize a CQ.
//
// A peer that ignores its credits can consume a whole SRQ, so a CQ that serves the SRQ holds headroom for
// all of its buffers, once.
func (s *station) reserve(need int, onSRQ bool) (*completionQueue, error) {
	v, caps := s.vector, s.device.Caps()
	headroom := 0
	if onSRQ {
		headroom = s.srq.count
	}
	if need+headroom > caps.MaxCQ {
		return nil, fmt.Errorf("a connection needs %d completion entries, but %s allows %d: lower the queue depth", need+headroom, caps.Name, caps.MaxCQ)
	}
	cq := &completionQueue{
		station: s, entries: need + headroom, reserved: need, headroom: headroom,
		private: v.polled || v.engine.config.PrivateCQs,
	}
	if !cq.private {
		for _, pooled := range s.cqs {
			if !pooled.private && pooled.reserved+need+max(pooled.headroom, headroom) <= pooled.entries {
				pooled.reserved, pooled.headroom = pooled.reserved+need, max(pooled.headroom, headroom)
				return pooled, nil
			}
		}
		cq.entries = min(max(cq.entries, sharedCQEntries), caps.MaxCQ)
	}
	var err error
	if cq.queue, err = s.device.NewCQ(v.Loop, v.Index%caps.Vectors, cq.entries, func() { cq.Poll() }); err != nil {
		return nil, err
	}
	cq.byQP = map[uint32]*Conn{}
	s.cqs = append(s.cqs, cq)
	v.Call(func() { v.AddPoller(cq) })
	return cq, nil
}

// unreserve returns exactly what reserve took. Pooled CQs stay until the vector stops.
func (s *station) unreserve(cq *completionQueue, entries int) {
	if cq.reserved -= entries; cq.private {
		s.cqs = slices.DeleteFunc(s.cqs, func(other *completionQueue) bool { return other == cq })
		cq.close()
	}
}

func (s *station) close() {
	if s.srq != nil {
		s.srq.shared.Close()
		s.srq.free()
	}
	for _, cq := range s.cqs {
		cq.close()
	}
}

func (s *station) addStats(stats *Stats) {
	for _, cq := range s.cqs {
		stats.CQs++
		stats.CQEntries += cq.entries
		stats.CQReserved += cq.reserved
	}
	if s.srq != nil {
		stats.SRQEntries += s.srq.count
		stats.ReceiveBytes += len(s.srq.memory)
	}
}

func (cq *completionQueue) close() {
	v := cq.station.vector
	v.Call(func() { v.RemovePoller(cq) })
	cq.queue.Close()
}

// attach makes c the owner of its QP's completions.
func (cq *completionQueue) attach(c *Conn) {
	cq.drain() // the QP's number may have had an earlier owner
	index, s := cq.slots.Take()
	s.conn, c.id = c, uint64(index)<<idSlotShift|uint64(s.generation)<<idNumberBits
	cq.byQP[c.number], cq.last = c, nil
}

// detach forgets a destroyed QP.
func (cq *completionQueue) detach(c *Conn) {
	cq.drain()
	index := int(c.id >> idSlotShift & idSlotMask)
	cq.slots.Items[index] = slot{generation: (cq.slots.Items[index].generation + 1) & idGenerationMask}
	cq.slots.Return(index)
	if cq.last = nil; cq.byQP[c.number] == c {
		delete(cq.byQP, c.number)
	}
}

// drain handles every completion that is in the queue now.
func (cq *completionQueue) drain() {
	for rounds := cq.entries/pollBudget + 1; rounds > 0 && cq.poll() >= pollBudget; rounds-- {
		continue
	}
}

// Poll implements reactor.Poller. The loop stays awake while it finds work, so a spent budget loses nothing.
func (cq *completionQueue) Poll() bool { return cq.poll() > 0 }

// Arm implements reactor.Poller.
func (cq *completionQueue) Arm() { cq.queue.Arm() }

func (cq *completionQueue) poll() (total int) {
	v := cq.station.vector
	for total < pollBudget {
		n := cq.queue.Poll(v.batch)
		if n == 0 {
			v.counters.EmptyPolls++
			break
		}
		v.counters.Polls++
		v.counters.Completions += uint64(n)
		for i := range n {
			cq.dispatch(&v.batch[i])
		}
		if total += n; n < len(v.batch) {
			break // a short batch has emptied the queue
		}
	}
	return total
}

// dispatch finds the owner of one completion.
func (cq *completionQueue) dispatch(wc *rdma.Completion) {
	number := int(wc.ID & idNumberMask)
	if wc.ID&idKindMask == idSharedReceive {
		if cq.last == nil || cq.last.number != wc.QP {
			cq.last = cq.byQP[wc.QP]
		}
		srq := cq.station.srq
		srq.repost(number) // whoever consumed it, even a dead connection
		if cq.last != nil {
			cq.last.received(wc, srq.buffer(number))
		}
		return
	}
	c := cq.slots.Items[wc.ID>>idSlotShift&idSlotMask].conn
	switch {
	case c == nil || c.id != wc.ID&^(idKindMask|idNumberMask):
	case wc.ID&idKindMask == idSend:
		c.sent(wc.Status, number)
	default:
		if wc.Status == rdma.Success && c.cause == nil {
			c.receives.repost(number)
		}
		c.received(wc, c.receives.buffer(number))
	}
}
