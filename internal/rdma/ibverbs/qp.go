package ibverbs

import (
	"encoding/binary"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

const (
	// wantedInline covers a completion or a command, which the card then need not fetch.
	wantedInline = 64
	// rnrTimer is the code for 0.64 ms. The default makes a peer wait 655 ms for a late receive.
	rnrTimer = 12
	// lastWQETimeout bounds the wait for an event that not every card raises.
	lastWQETimeout = time.Second
)

var opcodes = [...]int32{
	rdma.OpSend: wrSend, rdma.OpWrite: wrWrite, rdma.OpWriteImmediate: wrWriteImmediate, rdma.OpRead: wrRead,
	rdma.OpSendInvalidate: wrSendInvalidate,
}

type pendingSend struct {
	request  cSendWR
	segments [2]cSGE
}

type qp struct {
	link    *link
	handle  uintptr
	number  uint32
	loop    *reactor.Loop
	srq     *srq
	stopped func(error)

	lastWQE     chan struct{}
	lastWQEOnce sync.Once

	// staging has a registered slot for the Inline bytes of each entry of the send queue.
	staging       []byte
	stagingRegion rdma.Region
	nextSlot      int
	maxInline     int

	receives  receiveBatch
	sends     poster
	pending   []pendingSend
	scheduled bool
	ended     bool
}

func (l *link) NewQP(config rdma.QPConfig) (rdma.QP, error) {
	q := &qp{link: l, loop: config.Loop, stopped: config.Stopped, lastWQE: make(chan struct{})}
	var err error
	if q.staging, err = offheap.Alloc(config.SendDepth * rdma.MaxInline); err != nil {
		return nil, err
	}
	if q.stagingRegion, err = config.Domain.Register(q.staging, 0); err != nil {
		offheap.Free(q.staging)
		return nil, err
	}
	queue := config.CQ.(*cq)
	attr := cQPInit{sendCQ: queue.handle, receiveCQ: queue.handle, sendDepth: uint32(config.SendDepth), sendSGEs: 2, kind: qpReliable}
	if q.srq, _ = config.SRQ.(*srq); q.srq != nil {
		attr.srq = q.srq.batch.queue
	} else {
		attr.receiveDepth, attr.receiveSGEs = uint32(config.ReceiveDepth), 1
	}
	for _, q.maxInline = range []int{wantedInline, 0} { // no attribute tells what a card allows
		attempt := attr
		attempt.maxInline = uint32(q.maxInline)
		if err = lib.createQP.Check(addressOf(l.id), config.Domain.(*domain).pd, uintptr(unsafe.Pointer(&attempt))); err == nil {
			break
		}
	}
	if err != nil {
		q.freeStaging()
		return nil, pin("a queue pair", 128*(config.SendDepth+config.ReceiveDepth), err)
	}
	d := l.device
	q.handle, q.number = addressOf(l.id.qp), l.id.qp.number
	q.sends = poster{post: native.Func(d.context.postSend), queue: q.handle, stack: &queue.stack}
	q.receives.poster = poster{post: native.Func(d.context.postReceive), queue: q.handle, stack: &queue.stack}
	l.qp.Store(q)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.qps[q.handle] = q
	return q, nil
}

func (q *qp) Number() uint32 { return q.number }
func (*qp) Congested() bool  { return true }

// shortenRNRTimer is only a speed-up, which iWARP and some cards refuse.
func (q *qp) shortenRNRTimer() {
	if q.link.device.caps.WaitsForReceive {
		lib.modifyQP.Call(q.handle, uintptr(unsafe.Pointer(&cQPAttr{rnrTimer: rnrTimer})), qpMaskRNRTimer)
	}
}

func (q *qp) PostReceive(id uint64, buffer rdma.Local) {
	q.receives.add(id, buffer)
	q.schedule()
}

func (q *qp) PostSend(s *rdma.Send) {
	q.pending = append(q.pending, pendingSend{})
	p := &q.pending[len(q.pending)-1]
	r := &p.request
	r.id, r.opcode, r.address, r.key = s.ID, opcodes[s.Op], s.Remote.Address, s.Remote.Key
	if s.Op == rdma.OpSendInvalidate { // the key shares the immediate's field
		binary.NativeEndian.PutUint32(r.immediate[:], s.Remote.Key)
	} else {
		binary.BigEndian.PutUint32(r.immediate[:], s.Immediate)
	}
	if s.Signaled {
		r.flags = sendSignaled
	}
	if len(s.Inline) > 0 {
		slot := q.staging[q.nextSlot:][:rdma.MaxInline:rdma.MaxInline][:len(s.Inline)]
		q.nextSlot = (q.nextSlot + rdma.MaxInline) % len(q.staging)
		copy(slot, s.Inline)
		p.segments[0], r.count = segmentOf(rdma.Local{Bytes: slot, Key: q.stagingRegion.LocalKey()}), 1
	}
	if len(s.Data.Bytes) > 0 {
		p.segments[r.count] = segmentOf(s.Data)
		if r.count++; r.count == 2 && s.InlineLast {
			p.segments[0], p.segments[1] = p.segments[1], p.segments[0]
		}
	} else if r.count > 0 && len(s.Inline) <= q.maxInline {
		r.flags |= sendInline
	}
	q.schedule()
}

func (q *qp) schedule() {
	if !q.scheduled {
		q.scheduled = true
		q.loop.Defer((*doorbell)(q))
	}
}

type doorbell qp

func (d *doorbell) Run() {
	q := (*qp)(d)
	q.scheduled = false
	if err := q.flush(); err != nil {
		q.Disconnect(fmt.Errorf("the card refused a work request: %w", err))
	}
}

func (q *qp) flush() error {
	pending := q.pending
	if q.pending = pending[:0]; q.ended {
		return nil
	}
	if q.srq != nil {
		q.srq.Run()
	}
	if err := q.receives.flush(); err != nil || len(pending) == 0 {
		return err
	}
	var next uintptr
	for i := len(pending) - 1; i >= 0; i-- {
		p := &pending[i]
		p.request.next, p.request.list = next, addressOf(&p.segments[0])
		next = addressOf(&p.request)
	}
	return q.sends.ring(next)
}

// fail is Disconnect for any goroutine.
func (q *qp) fail(cause error) { q.loop.Post(reactor.Func(func() { q.Disconnect(cause) })) }

func (q *qp) lastReceiveTaken() { q.lastWQEOnce.Do(func() { close(q.lastWQE) }) }

func (q *qp) Disconnect(cause error) {
	if q.ended {
		return
	}
	q.ended = true
	go func() {
		// Either may fail, on a connection that never came up or is already down.
		lib.disconnect.Call(addressOf(q.link.id))
		lib.modifyQP.Call(q.handle, uintptr(unsafe.Pointer(&cQPAttr{state: qpStateError})), qpMaskState)
		if q.srq != nil {
			select {
			case <-q.lastWQE:
			case <-time.After(lastWQETimeout):
			}
		}
		q.loop.Post(reactor.Func(func() { q.stopped(cause) }))
	}()
}

func (q *qp) Close() {
	d, p := q.link.device, q.link.provider
	d.mu.Lock()
	delete(d.qps, q.handle)
	d.mu.Unlock()
	p.lifetime.RLock()
	lib.destroyQP.Call(addressOf(q.link.id))
	p.lifetime.RUnlock()
	q.freeStaging()
}

func (q *qp) freeStaging() {
	q.stagingRegion.Close()
	offheap.Free(q.staging)
}
