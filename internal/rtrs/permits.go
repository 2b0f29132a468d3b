package rtrs

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/fifo"
)

// permits is a session's free chunks, which all of its connections share on any loop. Only a shortage takes
// a lock: then chunks go to those who wait, in order.
type permits struct {
	free    []atomic.Uint64 // a bit for each chunk
	waiting atomic.Int32

	mu      sync.Mutex
	waiters fifo.Queue[permitWaiter]
}

// permitWaiter is called on any goroutine, and must not block.
type permitWaiter interface{ granted(chunk int) }

// newPermits returns the chunks from first to the last.
func newPermits(first, depth int) *permits {
	p := &permits{free: make([]atomic.Uint64, (depth+63)/64)}
	for chunk := first; chunk < depth; chunk++ {
		p.put(chunk)
	}
	return p
}

// take prefers low numbers, whose memory is likeliest to be in the server's cache.
func (p *permits) take() (chunk int, ok bool) {
	for i := range p.free {
		word := &p.free[i]
		for set := word.Load(); set != 0; set = word.Load() {
			if word.CompareAndSwap(set, set&(set-1)) {
				return 64*i + bits.TrailingZeros64(set), true
			}
		}
	}
	return 0, false
}

func (p *permits) put(chunk int) {
	p.free[chunk/64].Or(1 << (chunk % 64))
	if p.waiting.Load() > 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.feed()
	}
}

// await grants w one chunk, perhaps during the call.
func (p *permits) await(w permitWaiter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiters.Push(w)
	p.waiting.Add(1)
	p.feed()
}

func (p *permits) feed() {
	for p.waiters.Len() > 0 {
		chunk, ok := p.take()
		if !ok {
			return
		}
		p.waiting.Add(-1)
		p.waiters.Pop().granted(chunk)
	}
}
