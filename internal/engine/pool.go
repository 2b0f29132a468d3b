package engine

import (
	"errors"
	"math/bits"
	"slices"
	"time"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// MaxBuffer is the largest buffer, and so the largest transfer of one command.
const MaxBuffer = 1 << 20

const (
	minBufferShift = 12
	sizeClasses    = 9
	trimInterval   = 5 * time.Second
	growthBackoff  = time.Second
	// hoardTimeout is how long a connection may sit on buffers while others wait for them.
	hoardTimeout = 15 * time.Second
)

// slab is MaxBuffer bytes, cut into buffers of one size. An unused slab can be cut anew.
type slab struct {
	memory []byte
	region rdma.Region // nil in a vector's own pool
	key    uint32
	class  int
	used   int
	recent bool // used since the last trim
}

type buffer struct {
	slab   *slab
	offset int
}

// pool hands out page-aligned buffers on one loop, and grows as they are needed. A vector's own pool is
// not registered; a realm's is, in the background.
type pool struct {
	vector *Vector
	realm  *Realm
	domain rdma.Domain

	slabs   []*slab
	classes [sizeClasses][]buffer
	starved fifo.Queue[*Share] // in the order in which they ran short
	feeding bool
	growing bool
	retryAt time.Duration // after a failed registration
	trim    reactor.Timer
	evict   reactor.Timer
	used    int // bytes
}

func newPool(v *Vector, realm *Realm, domain rdma.Domain) *pool {
	return &pool{vector: v, realm: realm, domain: domain}
}

func classOf(size int) int { return bits.Len(uint(max(size, 1)-1) >> minBufferShift) }

// take returns a buffer, unless the pool is at its limit or has yet to grow.
func (p *pool) take(size int, beyondLimit bool) (buffer, bool) {
	class := classOf(size)
	if len(p.classes[class]) == 0 && !p.refill(class, beyondLimit) {
		return buffer{}, false
	}
	free := p.classes[class]
	b := free[len(free)-1]
	p.classes[class] = free[:len(free)-1]
	b.slab.used++
	b.slab.recent = true
	p.account(1 << (class + minBufferShift))
	return b, true
}

func (p *pool) put(b buffer) {
	class := b.slab.class
	b.slab.used--
	p.classes[class] = append(p.classes[class], b)
	p.account(-1 << (class + minBufferShift))
	p.scheduleFeed()
}

func (p *pool) account(bytes int) {
	p.used += bytes
	p.vector.counters.BufferBytes += bytes
}

func (p *pool) refill(class int, beyondLimit bool) bool {
	for _, s := range p.slabs {
		if s.used == 0 {
			p.withdraw(s)
			p.cut(s, class)
			return true
		}
	}
	if !beyondLimit && len(p.slabs) > 0 && (len(p.slabs)+1)*MaxBuffer > p.vector.engine.config.BufferLimit {
		return false
	}
	if p.domain != nil {
		p.growRegistered()
		return false
	}
	memory, err := offheap.Alloc(MaxBuffer)
	if err != nil {
		p.growthFailed(err)
		return false
	}
	p.add(&slab{memory: memory}, class)
	if !p.trim.Running() {
		p.vector.StartTimer(&p.trim, trimInterval, (*trimmer)(p))
	}
	return true
}

func (p *pool) add(s *slab, class int) {
	p.slabs = append(p.slabs, s)
	p.cut(s, class)
}

func (p *pool) cut(s *slab, class int) {
	s.class = class
	size := 1 << (class + minBufferShift)
	for offset := MaxBuffer - size; offset >= 0; offset -= size {
		p.classes[class] = append(p.classes[class], buffer{s, offset})
	}
}

// withdraw takes an unused slab's buffers out of their class.
func (p *pool) withdraw(s *slab) {
	p.classes[s.class] = slices.DeleteFunc(p.classes[s.class], func(b buffer) bool { return b.slab == s })
}

func (p *pool) growRegistered() {
	if p.growing || len(p.slabs) > 0 && p.vector.Now() < p.retryAt {
		return
	}
	p.growing = true
	p.realm.hold()
	p.vector.engine.busy.Go(func() { // a connection is holding the engine
		defer p.realm.Release()
		memory, region, err := allocateRegistered(p.domain, MaxBuffer, p.realm.poolAccess)
		if !p.vector.Call(func() { p.grown(memory, region, err) }) && err == nil {
			region.Close()
			offheap.Free(memory)
		}
	})
}

func (p *pool) grown(memory []byte, region rdma.Region, err error) {
	p.growing = false
	if err != nil {
		p.growthFailed(err)
		return
	}
	p.add(&slab{memory: memory, region: region, key: region.LocalKey()}, sizeClasses-1)
	p.scheduleFeed()
}

// growthFailed lets commands wait for the buffers that exist. With none, they would wait for ever.
func (p *pool) growthFailed(err error) {
	p.retryAt = p.vector.Now() + growthBackoff
	if len(p.slabs) > 0 {
		p.scheduleFeed()
		return
	}
	p.vector.Defer(reactor.Func(func() {
		for p.starved.Len() > 0 {
			share := p.starved.Pop()
			share.starved = false
			share.endpoint.Close(err)
		}
	}))
}

func allocateRegistered(domain rdma.Domain, size int, access rdma.Access) ([]byte, rdma.Region, error) {
	memory, err := offheap.Alloc(size)
	if err != nil {
		return nil, nil, err
	}
	region, err := domain.Register(memory, access)
	if err != nil {
		offheap.Free(memory)
		return nil, nil, err
	}
	return memory, region, nil
}

func (p *pool) scheduleFeed() {
	if p.starved.Len() > 0 && !p.feeding {
		p.feeding = true
		p.vector.Defer((*feeder)(p))
	}
}

// feeder serves starved connections in turn, one command each.
type feeder pool

func (f *feeder) Run() {
	p := (*pool)(f)
	for p.starved.Len() > 0 {
		share := *p.starved.At(0)
		if share.mayGrant() && !share.grantNext() {
			break
		}
		p.starved.Pop()
		share.starved = false
		share.joinQueue()
	}
	if p.feeding = false; p.starved.Len() > 0 && !p.evict.Running() {
		p.vector.StartTimer(&p.evict, hoardTimeout/8, (*evictor)(p))
	}
}

var errHoarding = errors.New("its commands made no progress while others waited for their buffers")

// evictor frees the buffers of peers that neither send the data that they announced nor take their replies.
type evictor pool

func (e *evictor) Run() {
	p := (*pool)(e)
	if p.starved.Len() == 0 {
		return
	}
	for endpoint := range p.vector.endpoints {
		if s := &endpoint.Share; s.pool == p && s.held > 0 && p.vector.Now()-s.moved > hoardTimeout {
			endpoint.Close(errHoarding)
		}
	}
	p.scheduleFeed()
}

// trimmer returns the memory of a past burst to the system.
type trimmer pool

func (t *trimmer) Run() {
	p := (*pool)(t)
	p.slabs = slices.DeleteFunc(p.slabs, func(s *slab) bool {
		unneeded := s.used == 0 && !s.recent
		if s.recent = false; unneeded {
			p.withdraw(s)
			offheap.Free(s.memory)
		}
		return unneeded
	})
	if len(p.slabs) > 0 {
		p.vector.StartTimer(&p.trim, trimInterval, t)
	}
}

// free releases a pool that no loop uses any more.
func (p *pool) free() {
	for _, s := range p.slabs {
		if s.region != nil {
			s.region.Close()
		}
		if s.used == 0 {
			offheap.Free(s.memory)
		}
	}
	p.slabs = nil
}
