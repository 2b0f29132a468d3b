package target

import (
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/reactor"
)

const (
	stripeShift = 12
	stripeCount = 4096
	writeHeld   = -1 << 30
)

// span is a run of stripes, which wraps around.
type span struct {
	first, count uint16
	exclusive    bool
}

var wholeDisk = span{count: stripeCount, exclusive: true}

func spanOf(offset, length int64, exclusive bool) span {
	if length == 0 {
		return span{}
	}
	first, last := offset>>stripeShift, (offset+length-1)>>stripeShift
	return span{uint16(first % stripeCount), uint16(min(last-first+1, stripeCount)), exclusive}
}

func (s span) stripe(i uint16) uint16 { return (s.first + i) % stripeCount }

// rangeHolder is one request for a span.
type rangeHolder struct {
	span
	loop    *reactor.Loop // where granted runs; nil for any goroutine
	granted reactor.Task
}

// rangeLock orders overlapping operations across all vectors: reads share a range, and anything else has
// it alone. So no block is torn, compare-and-write is atomic, and a retry lands after the write it repeats.
//
// Pages hash to stripes, and without a conflict it costs one atomic operation per page. Waiters never
// block a loop, and are served in order of arrival wherever they overlap.
type rangeLock struct {
	stripes [stripeCount]atomic.Int32 // readers, plus writeHeld
	queued  atomic.Int32

	mu      sync.Mutex
	waiters []*rangeHolder
}

// acquire reports whether h holds its span now. Otherwise h.granted runs once it does.
func (l *rangeLock) acquire(h *rangeHolder) bool {
	if h.count == 0 || l.queued.Load() == 0 && l.try(h.span) {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queued.Add(1)
	l.waiters = append(l.waiters, h)
	return l.grant(h)
}

func (l *rangeLock) release(s span) {
	l.drop(s)
	if s.count > 0 && l.queued.Load() > 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.grant(nil)
	}
}

// try takes all of s or nothing. Whoever it delays meanwhile is served by the grant that follows a failure.
func (l *rangeLock) try(s span) bool {
	for i := range s.count {
		stripe := &l.stripes[s.stripe(i)]
		switch {
		case s.exclusive && !stripe.CompareAndSwap(0, writeHeld):
			s.count = i
		case !s.exclusive && stripe.Add(1) < 0:
			s.count = i + 1
		default:
			continue
		}
		l.drop(s)
		return false
	}
	return true
}

func (l *rangeLock) drop(s span) {
	undo := int32(-1)
	if s.exclusive {
		undo = -writeHeld
	}
	for i := range s.count {
		l.stripes[s.stripe(i)].Add(undo)
	}
}

// grant serves every waiter that overlaps no earlier one and no holder. It reports whether self is among them.
func (l *rangeLock) grant(self *rangeHolder) (selfGranted bool) {
	var wanted [stripeCount / 64]uint64
	kept := l.waiters[:0]
	for _, h := range l.waiters {
		behind := false
		for i := uint16(0); i < h.count && !behind; i++ {
			behind = wanted[h.stripe(i)/64]&(1<<(h.stripe(i)%64)) != 0
		}
		if behind || !l.try(h.span) {
			for i := range h.count {
				wanted[h.stripe(i)/64] |= 1 << (h.stripe(i) % 64)
			}
			kept = append(kept, h)
			continue
		}
		l.queued.Add(-1)
		switch {
		case h == self:
			selfGranted = true
		case h.loop != nil:
			h.loop.Post(h.granted)
		default:
			h.granted.Run()
		}
	}
	clear(l.waiters[len(kept):])
	l.waiters = kept
	return selfGranted
}
