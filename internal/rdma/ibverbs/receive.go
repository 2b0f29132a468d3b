package ibverbs

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// poster calls one of a driver's post functions without allocating.
type poster struct {
	post     native.Func
	queue    uintptr
	stack    *native.Stack
	rejected uintptr
}

func (p *poster) ring(first uintptr) error {
	if status := p.stack.Call(p.post, p.queue, first, addressOf(&p.rejected)); status != 0 {
		return unix.Errno(max(status, -status))
	}
	return nil
}

func segmentOf(memory rdma.Local) cSGE {
	return cSGE{addressOf(unsafe.SliceData(memory.Bytes)), uint32(len(memory.Bytes)), memory.Key}
}

type pendingReceive struct {
	request cReceiveWR
	segment cSGE
}

// receiveBatch gathers receives for one doorbell.
type receiveBatch struct {
	poster
	pending []pendingReceive
}

func (b *receiveBatch) add(id uint64, buffer rdma.Local) {
	b.pending = append(b.pending, pendingReceive{cReceiveWR{id: id, count: int32(min(len(buffer.Bytes), 1))}, segmentOf(buffer)})
}

func (b *receiveBatch) flush() error {
	if len(b.pending) == 0 {
		return nil
	}
	var next uintptr
	for i := len(b.pending) - 1; i >= 0; i-- {
		r := &b.pending[i]
		r.request.next, r.request.list = next, addressOf(&r.segment)
		next = addressOf(&r.request)
	}
	b.pending = b.pending[:0]
	return b.ring(next)
}

type srq struct {
	loop   *reactor.Loop
	batch  receiveBatch
	closed bool
}

func (d *domain) NewSRQ(entries int) (rdma.SRQ, error) {
	stack, err := native.NewStack()
	if err != nil {
		return nil, err
	}
	attr := cSRQInit{entries: uint32(entries), maxSGE: 1}
	handle, err := lib.createSRQ.Create(d.pd, uintptr(unsafe.Pointer(&attr)))
	if err != nil {
		stack.Free()
		return nil, pin("a shared receive queue", 64*entries, err)
	}
	s := &srq{}
	s.batch.poster = poster{post: native.Func(d.device.context.postSRQ), queue: handle, stack: &stack}
	return s, nil
}

func (s *srq) Start(loop *reactor.Loop) { s.loop = loop }

func (s *srq) PostReceive(id uint64, buffer rdma.Local) {
	if s.batch.add(id, buffer); len(s.batch.pending) == 1 {
		s.loop.Defer(s)
	}
}

// Run posts the batch. That fails only when the card does, which ends its connections too.
func (s *srq) Run() {
	if !s.closed {
		_ = s.batch.flush()
	}
}

func (s *srq) Close() {
	if s.loop != nil {
		s.loop.Call(func() { s.closed = true })
	}
	lib.destroySRQ.Call(s.batch.queue)
	s.batch.stack.Free()
}
