package initiator

import (
	"fmt"
	"slices"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// Policy chooses among connected paths.
type Policy uint8

// The policies.
const (
	FewestInFlight Policy = iota
	RoundRobin
	LowestLatency
)

// latencyProbeInterval is how often LowestLatency tries another path, whose figure would otherwise go stale.
const latencyProbeInterval = 256

const busyPause = 50 * time.Millisecond

// lane is one I/O queue of a session. All of it but the constant fields belongs to its vector's loop.
type lane struct {
	session   *Session
	vector    *engine.Vector
	placement engine.Placement
	polled    bool

	ports       []*Port // those that are connected
	waiting     fifo.Queue[*Request]
	failure     error // once set, the answer to every request
	turn        int
	dispatching bool
	watchdog    reactor.Timer
}

// Port is a lane's connection on one path. Apart from Open, its methods are for its vector's loop.
type Port struct {
	Vector *engine.Vector
	// Polled says that the port belongs to a poll queue.
	Polled bool

	lane     *lane
	path     *Path
	channel  Channel
	requests fifo.Table[*Request] // by tag
	depth    int
	full     bool // the channel has refused a request
	latency  time.Duration
	pausing  []pausedTag
	pause    reactor.Timer
}

// Open gives the port its channel, and the number of requests that may be in flight. Requests flow once
// Connect has returned.
func (p *Port) Open(channel Channel, depth int) {
	p.Vector.Call(func() { p.channel, p.depth = channel, depth })
}

// Request returns the request in flight under a tag that came from the server, or nil.
func (p *Port) Request(tag int) *Request { return p.requests.Get(tag) }

// Complete returns a request to its owner. The driver is done with its Data. It may be called during Issue.
func (p *Port) Complete(tag int, err error) {
	r := p.requests.Remove(tag)
	p.latency += (p.Vector.Now() - r.issued - p.latency) / 8
	r.Err = err
	r.owner.finished(r)
	p.lane.dispatch()
}

// Retry sends a request again, for a status that calls for that, within the time that a request may take.
func (p *Port) Retry(tag int, cause error) {
	p.lane.retry(p.requests.Remove(tag), cause)
	p.lane.dispatch()
}

// RetryLater is Retry after a pause, for a server that is busy.
func (p *Port) RetryLater(tag int, cause error) {
	if p.pausing = append(p.pausing, pausedTag{tag, cause}); len(p.pausing) > 1 {
		return
	}
	p.Vector.StartTimer(&p.pause, busyPause, reactor.Func(func() {
		due := p.pausing
		p.pausing = nil
		for _, paused := range due {
			p.Retry(paused.tag, paused.cause)
		}
	}))
}

type pausedTag struct {
	tag   int
	cause error
}

// Resume says that the channel has room again.
func (p *Port) Resume() {
	p.full = false
	p.lane.dispatch()
}

func (p *Port) inFlight() int { return p.requests.Taken() }

func (l *lane) submit(r *Request) {
	if r.Err = l.failure; r.Err == nil {
		r.Err = l.session.info.Load().check(r)
	}
	if r.Err != nil {
		r.owner.finished(r)
		return
	}
	r.born = l.vector.Now()
	l.waiting.Push(r)
	l.dispatch()
}

func (l *lane) dispatch() {
	if l.dispatching || l.waiting.Len() == 0 {
		return
	}
	l.dispatching = true
	for l.waiting.Len() > 0 {
		p := l.choose()
		if p == nil {
			break
		}
		r := *l.waiting.At(0)
		tag, entry := p.requests.Take()
		*entry, r.issued = r, l.vector.Now()
		if p.channel.Issue(tag, r) {
			l.waiting.Pop()
		} else {
			p.requests.Remove(tag)
			p.full = true
		}
	}
	l.dispatching = false
	if !l.watchdog.Running() {
		l.vector.StartTimer(&l.watchdog, l.session.options.IOTimeout/4, (*watchdog)(l))
	}
}

// choose returns a port with room, or nil.
func (l *lane) choose() (best *Port) {
	policy := l.session.options.Policy
	if l.turn++; policy == LowestLatency && l.turn%latencyProbeInterval == 0 {
		policy = RoundRobin
		l.turn += l.turn / latencyProbeInterval % max(len(l.ports), 1)
	}
	for i := range l.ports {
		p := l.ports[0]
		if len(l.ports) > 1 {
			p = l.ports[(l.turn+i)%len(l.ports)]
		}
		switch {
		case p.full || p.inFlight() == p.depth:
		case best == nil,
			policy == FewestInFlight && p.inFlight() < best.inFlight(),
			policy == LowestLatency && p.latency < best.latency:
			best = p
		}
	}
	return best
}

// retry queues a request whose attempt has failed, unless it is too old to go on.
func (l *lane) retry(r *Request, cause error) {
	options := &l.session.options
	if r.Err = l.failure; r.Err == nil && l.vector.Now()-r.born < options.IOTimeout+options.ReconnectTimeout {
		l.waiting.Push(r)
		return
	}
	if r.Err == nil {
		r.Err = cause
	}
	r.owner.finished(r)
}

// recall takes back what was in flight on a port whose link is closed.
func (l *lane) recall(p *Port, cause error) {
	l.vector.StopTimer(&p.pause)
	for tag, r := range p.requests.Items {
		switch {
		case r == nil:
		case r.Op == CompareAndWrite && l.failure == nil: // a second attempt could miscompare against the first
			r.Err = fmt.Errorf("%w, and the compare-and-write may or may not have happened: %w", ErrDisconnected, cause)
			r.owner.finished(p.requests.Remove(tag))
		default:
			l.retry(p.requests.Remove(tag), fmt.Errorf("%w: %w", ErrDisconnected, cause))
		}
	}
	l.dispatch()
}

func (l *lane) disconnect(p *Port) {
	l.ports = slices.DeleteFunc(l.ports, func(other *Port) bool { return other == p })
}

// fail answers all waiting and future requests with err.
func (l *lane) fail(err error) {
	if l.failure == nil {
		l.failure = err
	}
	l.vector.StopTimer(&l.watchdog)
	for l.waiting.Len() > 0 {
		l.retry(l.waiting.Pop(), err)
	}
}

// watchdog fails a path on which a request has gone unanswered for too long.
type watchdog lane

func (w *watchdog) Run() {
	l := (*lane)(w)
	timeout, busy := l.session.options.IOTimeout, l.waiting.Len() > 0
	for _, p := range l.ports {
		busy = busy || p.inFlight() > 0
		overdue := func(r *Request) bool { return r != nil && l.vector.Now()-r.issued > timeout }
		starved := p.inFlight() == 0 && l.waiting.Len() > 0 && l.vector.Now()-(*l.waiting.At(0)).born > timeout
		if starved || slices.ContainsFunc(p.requests.Items, overdue) {
			p.path.Fail(fmt.Errorf("no answer within %v", timeout))
		}
	}
	if busy {
		l.vector.StartTimer(&l.watchdog, timeout/4, w)
	}
}
