package iwarp

import (
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/stream"
)

// Linux's siw can miss data that arrives while it is still accepting, until more comes. So an initiator
// repeats an empty WRITE until it has heard from its peer.
const (
	nudgeInterval = 20 * time.Millisecond
	maxNudges     = 25
)

var (
	lastQPNumber atomic.Uint32

	errOverrun = errors.New("the completion queue overran")
	errKeyBusy = errors.New("the peer answered a command while still using its memory")
)

type qp struct {
	loop    *reactor.Loop
	stream  *stream.Stream // nil until the handshake is done
	number  uint32
	domain  *domain
	cq      *cq
	stopped func(error)
	ended   bool
	crc     bool
	heard   bool // an FPDU has arrived
	corked  bool // the responder may not speak first (RFC 5044 section 7.1.2)
	nudge   reactor.Timer
	nudges  int

	bindings    fifo.Table[binding]
	lastRegion  *region
	lastRegions *map[uint32]*region // the table in which lastRegion was found

	transmitter
	receiver
}

// binding is a slice exposed by Bind. Its key is its index and a generation.
type binding struct {
	memory    []byte
	key       uint32
	access    rdma.Access
	busyUntil uint64 // the stream position after the last READ response that refers to it
}

const bindingIndexBits = 16

func newQP(config rdma.QPConfig) *qp {
	q := &qp{
		loop: config.Loop, number: lastQPNumber.Add(1), stopped: config.Stopped,
		domain: config.Domain.(*domain), cq: config.CQ.(*cq),
	}
	if q.receives, _ = config.SRQ.(*receiveQueue); q.receives == nil {
		q.receives = &receiveQueue{}
	}
	q.sendMSN, q.receiveMSN = [queueCount]uint32{1, 1, 1}, [queueCount]uint32{1, 1, 1}
	return q
}

func (q *qp) start(socket *stream.Socket, responder, crc bool, readsOut int) (err error) {
	if q.ended {
		return net.ErrClosed
	}
	q.crc, q.readsOut, q.corked = crc, readsOut, responder
	if q.stream, err = stream.Start(q.loop, socket, q.closed); err != nil {
		return err
	}
	q.stream.SetReceiver(q)
	if responder {
		q.stream.Cork(true)
	} else {
		(*nudger)(q).Run()
	}
	q.sendEarlyPosts()
	return nil
}

type nudger qp

func (n *nudger) Run() {
	q := (*qp)(n)
	if q.nudges++; !q.heard && q.nudges <= maxNudges {
		q.emit(&segment{op: opWrite, tagged: true}, nil, &noData)
		q.loop.StartTimer(&q.nudge, nudgeInterval, n)
	}
}

func (q *qp) Number() uint32                           { return q.number }
func (q *qp) PostReceive(id uint64, buffer rdma.Local) { q.receives.PostReceive(id, buffer) }
func (q *qp) Congested() bool                          { return q.stream == nil || q.crc || q.stream.Congested() }
func (*qp) Close()                                     {}

func (q *qp) Disconnect(cause error) {
	switch {
	case q.ended:
	case q.stream == nil:
		q.ended = true
		q.loop.Defer(reactor.Func(func() { q.stopped(cause) }))
	default:
		q.stream.End(cause)
	}
}

func (q *qp) closed(cause error) {
	q.ended = true
	q.loop.StopTimer(&q.nudge)
	if q.assembling {
		q.complete(q.message.id, rdma.Flushed) // an SRQ wants its buffer back
	}
	q.cq.offer()
	q.stopped(cause)
}

// complete adds a completion. It returns nil if the queue has overrun, which ends the connection.
func (q *qp) complete(id uint64, status rdma.Status) *rdma.Completion {
	c := q.cq.add()
	if c == nil {
		q.stream.Close(errOverrun)
		return nil
	}
	c.ID, c.QP, c.Status = id, q.number, status
	return c
}

func (q *qp) Bind(memory []byte, access rdma.Access) rdma.Remote {
	index, b := q.bindings.Take()
	if b.key = (b.key | uint32(index)) + 1<<bindingIndexBits; b.key&regionKeyBit != 0 {
		b.key = b.key&^regionKeyBit | 1<<bindingIndexBits // never zero
	}
	b.memory, b.access, b.busyUntil = memory, access, 0
	return rdma.Remote{Key: b.key, Length: uint32(len(memory))}
}

func (q *qp) Unbind(key uint32) {
	b := q.binding(key)
	if !q.ended && (b.busyUntil > q.stream.Sent() || q.placing && q.header.op == opWrite && q.header.stag == key) {
		q.stream.Abort(errKeyBusy)
	}
	b.memory, b.access = nil, 0
	q.bindings.Return(int(key & (1<<bindingIndexBits - 1)))
}

func (q *qp) binding(key uint32) *binding {
	if index := int(key & (1<<bindingIndexBits - 1)); index < len(q.bindings.Items) && q.bindings.Items[index].key == key {
		return &q.bindings.Items[index]
	}
	return nil
}

// resolve returns the memory that a peer names, if it may have it.
func (q *qp) resolve(key uint32, offset uint64, length int, access rdma.Access) ([]byte, fault) {
	var memory []byte
	var allowed rdma.Access
	if key&regionKeyBit != 0 {
		if regions := q.domain.regions.Load(); regions != q.lastRegions || q.lastRegion == nil || q.lastRegion.key != key {
			q.lastRegion, q.lastRegions = (*regions)[key], regions
		}
		if r := q.lastRegion; r != nil {
			memory, allowed = r.memory, r.access
		}
	} else if b := q.binding(key); b != nil {
		memory, allowed = b.memory, b.access
	}
	badKey, badRange := faultKey, faultRange
	if access == rdma.RemoteRead {
		badKey, badRange = faultReadKey, faultReadRange
	}
	switch {
	case allowed == 0:
		return nil, badKey
	case allowed&access == 0:
		return nil, faultAccess
	case offset > uint64(len(memory)) || uint64(length) > uint64(len(memory))-offset:
		return nil, badRange
	}
	return memory[offset:][:length], 0
}
