package engine

import (
	"net"
	"time"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// These cap the buffer bytes of one connection, so that slow peers cannot drain their pool. The lower one
// holds once half of the pool is in use. Any connection may have one buffer.
const (
	shareLimit        = 4 * MaxBuffer
	crowdedShareLimit = MaxBuffer / 4
)

// Completer learns the outcome of something asynchronous, on the loop.
type Completer interface{ Finished(err error) }

// CompleterFunc adapts a function to Completer.
type CompleterFunc func(err error)

// Finished calls f.
func (f CompleterFunc) Finished(err error) { f(err) }

// Buffer is one command's hold on off-heap memory, which may contain another peer's old bytes. It has one
// owner, who calls Release when the back end and the wire are both done with it. The zero value is empty.
type Buffer struct {
	rdma.Local
	buffer buffer
	pool   *pool
	share  *Share
	size   int
	waiter Completer
}

// Share is a connection's account with its buffer pool.
type Share struct {
	endpoint *Endpoint
	pool     *pool
	held     int
	moved    time.Duration // when held last changed
	waiting  fifo.Queue[*Buffer]
	starved  bool // it is in the pool's queue
	closed   bool
}

// Claim asks for size bytes, at most MaxBuffer. It reports true if b holds them now. Otherwise the command
// waits for a buffer, in order, and waiter is told later: with an error if the connection ended first.
func (s *Share) Claim(b *Buffer, size int, waiter Completer) bool {
	b.size = size
	if s.waiting.Len() == 0 && s.pool.starved.Len() == 0 && s.hasRoom(size) && !s.closed && s.grant(b) {
		return true
	}
	b.waiter = waiter
	s.waiting.Push(b)
	if s.closed {
		s.pool.vector.Defer((*refuser)(s))
	}
	s.joinQueue()
	s.pool.scheduleFeed()
	return false
}

func (s *Share) hasRoom(size int) bool {
	wanted := s.held + size
	return wanted <= crowdedShareLimit || s.held == 0 || wanted <= shareLimit && s.pool.used <= s.pool.vector.engine.config.BufferLimit/2
}

func (s *Share) grant(b *Buffer) bool {
	if !b.takeFrom(s.pool, false) {
		return false
	}
	b.share = s
	s.held += b.size
	s.moved = s.pool.vector.Now()
	s.endpoint.references++
	return true
}

func (b *Buffer) takeFrom(p *pool, beyondLimit bool) (ok bool) {
	if b.buffer, ok = p.take(b.size, beyondLimit); ok {
		slab, from := b.buffer.slab, b.buffer.offset
		b.Local, b.pool = rdma.Local{Bytes: slab.memory[from : from+b.size : from+b.size], Key: slab.key}, p
	}
	return ok
}

func (s *Share) mayGrant() bool {
	return !s.closed && s.waiting.Len() > 0 && s.hasRoom((*s.waiting.At(0)).size)
}

func (s *Share) grantNext() bool {
	if !s.grant(*s.waiting.At(0)) {
		return false
	}
	s.waiting.Pop().waiter.Finished(nil)
	return true
}

// joinQueue puts the share in the pool's queue if only the pool holds its next command back.
func (s *Share) joinQueue() {
	if !s.starved && s.mayGrant() {
		s.starved = true
		s.pool.starved.Push(s)
	}
}

// refuser fails the commands of a closed connection that still wait for a buffer.
type refuser Share

func (r *refuser) Run() {
	for r.waiting.Len() > 0 {
		r.waiting.Pop().waiter.Finished(net.ErrClosed)
	}
	r.pool.scheduleFeed() // this share may have been holding up the queue
}

// Stage fills b with a copy of data, at most MaxBuffer bytes, without waiting. It is for bytes that have
// already arrived, which the protocol's credits bound. The buffer is aligned but not registered.
func (v *Vector) Stage(b *Buffer, data []byte) {
	if b.size = len(data); !b.takeFrom(v.buffers, true) {
		b.Local = rdma.Local{Bytes: make([]byte, len(data))}
	}
	copy(b.Bytes, data)
}

// Release gives the memory back. It does nothing if b is empty.
func (b *Buffer) Release() {
	b.Bytes = nil
	if b.pool == nil {
		return
	}
	s := b.share
	if s != nil {
		s.held -= b.size
		s.moved = s.pool.vector.Now()
		s.joinQueue()
	}
	b.pool.put(b.buffer)
	b.pool, b.share = nil, nil
	if s != nil {
		s.endpoint.Unhold()
	}
}
