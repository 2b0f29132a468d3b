package initiator

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
)

const (
	connectTimeout = 10 * time.Second
	minBackoff     = 10 * time.Millisecond
	maxBackoff     = time.Second
)

// errChanged ends the reconnecting: sending the old volume's I/O to a new one would corrupt it.
var errChanged = errors.New("the server now has a different volume under this name")

// Path is one attempt to use one address, from Connect until its link fails.
type Path struct {
	Route engine.Route
	// Ports holds the event-driven ports and then the polled ones.
	Ports []*Port
	// Control is the vector for a connection that carries no I/O.
	Control *engine.Vector
	// Attempt counts the earlier calls of Connect for this route.
	Attempt int

	session *Session
	link    Link
	failed  chan error
}

// Fail gives the path up. Any goroutine may call it, also on a loop, and only the first cause counts.
func (p *Path) Fail(cause error) {
	select {
	case p.failed <- cause:
	default:
	}
}

// Resized records a new size of the volume. Any goroutine may call it.
func (p *Path) Resized(size int64) { p.session.updateInfo(func(i *Info) { i.Size = size }) }

// route keeps one address connected.
type route struct {
	engine.Route
	session  *Session
	ctx      context.Context
	remove   context.CancelFunc
	removed  chan struct{}
	attempts int
	current  *Path // under session.mu; nil while it is down
}

func (r *route) connect(ctx context.Context) (*Path, error) {
	s := r.session
	p := &Path{Route: r.Route, Control: s.lanes[0].vector, Attempt: r.attempts, session: s, failed: make(chan error, 1)}
	r.attempts++
	for _, l := range s.lanes {
		p.Ports = append(p.Ports, &Port{Vector: l.vector, Polled: l.polled, lane: l, path: p})
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	var err error
	if p.link, err = s.driver.Connect(ctx, p); err != nil {
		return nil, err
	}
	if err := s.adopt(p.link.Info()); err != nil {
		p.link.Close(true)
		return nil, err
	}
	return p, nil
}

// adopt checks what a new link says against what the session knows.
func (s *Session) adopt(info Info) error {
	if info.BlockSize <= 0 || bits.OnesCount(uint(info.BlockSize)) != 1 || info.MaxTransfer < info.BlockSize || info.Size < 0 {
		return ProtocolError("a volume of %d bytes, in blocks of %d and transfers of %d", info.Size, info.BlockSize, info.MaxTransfer)
	}
	blocks := ^int64(info.BlockSize - 1)
	info.MaxTransfer = min(info.MaxTransfer, engine.MaxBuffer) & int(blocks)
	info.MaxDiscard, info.MaxWriteZeroes = info.MaxDiscard&blocks, info.MaxWriteZeroes&blocks
	info.Queues, info.PollQueues = s.options.Queues, s.options.PollQueues
	if s.info.CompareAndSwap(nil, &info) {
		return nil
	}
	if known := s.info.Load(); info.ID != known.ID || info.BlockSize != known.BlockSize || info.MaxTransfer < known.MaxTransfer {
		return errChanged
	}
	s.updateInfo(func(known *Info) { known.Size, known.ReadOnly = info.Size, info.ReadOnly })
	return nil
}

// up lets requests flow on a connected path.
func (r *route) up(p *Path) {
	r.session.setCurrent(r, p)
	for _, port := range p.Ports {
		port.Vector.Call(func() {
			port.lane.ports = append(port.lane.ports, port)
			port.lane.dispatch()
		})
	}
}

// down closes a path, and sends its requests elsewhere as soon as that is safe.
func (r *route) down(p *Path, cause error, orderly bool) {
	s := r.session
	s.setCurrent(r, nil)
	for _, port := range p.Ports {
		port.Vector.Call(func() { port.lane.disconnect(port) })
	}
	p.link.Close(orderly)
	writing := false
	for _, port := range p.Ports {
		port.Vector.Call(func() {
			writing = writing || slices.ContainsFunc(port.requests.Items, func(r *Request) bool { return r != nil && r.Op != Read })
		})
	}
	_, fenced := p.link.(Fencer)
	s.background.Go(func() {
		if writing && fenced {
			s.fence(p.link)
		}
		for _, port := range p.Ports {
			port.Vector.Call(func() { port.lane.recall(port, cause) })
		}
	})
}

// fence returns once some live link has fenced the failed one, or the session has ended.
func (s *Session) fence(failed Link) {
	for backoff := minBackoff; ; backoff = min(2*backoff, maxBackoff/10) {
		for _, p := range s.livePaths() {
			ctx, cancel := context.WithTimeout(s.ctx, connectTimeout)
			err := p.link.(Fencer).Fence(ctx, failed)
			if cancel(); err == nil {
				return
			}
			p.Fail(err)
		}
		if !pause(s.ctx, backoff) {
			return
		}
	}
}

func pause(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

// maintain runs until the route is removed or the session ends. The path is up, or nil.
func (r *route) maintain(p *Path) {
	defer close(r.removed)
	log := r.session.engine.Log.With("server", r.Remote)
	for {
		if p != nil {
			select {
			case cause := <-p.failed:
				log.Warn("path lost", "cause", cause)
				r.down(p, cause, false)
			case <-r.ctx.Done():
				r.down(p, ErrClosed, true)
				return
			}
		}
		if p = r.reconnect(); p == nil {
			return
		}
		log.Info("path connected")
		r.up(p)
	}
}

// reconnect goes on for as long as another path works, and for ReconnectTimeout once none does.
func (r *route) reconnect() *Path {
	s := r.session
	for backoff := minBackoff; pause(r.ctx, backoff); backoff = min(2*backoff, maxBackoff) {
		p, err := r.connect(r.ctx)
		if err == nil {
			return p
		}
		final := errors.Is(err, errChanged) || errors.Is(err, ErrDenied)
		if outage, down := s.outage(); down && r.ctx.Err() == nil && (final || outage >= s.options.ReconnectTimeout) {
			s.end(fmt.Errorf("%w, and reconnecting to %s failed: %w", ErrDisconnected, r.Remote, err))
		}
	}
	return nil
}
