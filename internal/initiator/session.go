package initiator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
)

// Defaults and limits of Options.
const (
	DefaultIOTimeout        = 30 * time.Second
	DefaultReconnectTimeout = 60 * time.Second
	MaxQueues               = 1024
)

// Options configures a session.
type Options struct {
	Routes     []engine.Route
	Queues     int // event-driven; default 1
	PollQueues int // -1: one per core
	Policy     Policy
	// IOTimeout is how long a request may go unanswered before its path counts as failed.
	IOTimeout time.Duration
	// ReconnectTimeout is how long requests wait while no path works. Then the session ends.
	ReconnectTimeout time.Duration
}

// Session is an open volume. Its methods are safe for concurrent use, off the loops.
type Session struct {
	engine  *engine.Engine
	driver  Driver
	options Options
	lanes   []*lane // the event-driven ones first
	info    atomic.Pointer[Info]
	ctx     context.Context
	cancel  context.CancelFunc

	background sync.WaitGroup
	use        sync.RWMutex // read-held by callers that are on a lane's loop or wait for one
	closed     bool         // under use
	closeOnce  sync.Once
	calls      calls

	mu        sync.Mutex
	routes    []*route
	downSince time.Time
}

var sessionCount atomic.Uint64

// Open connects. It succeeds if any route does, and keeps trying the others.
func Open(ctx context.Context, e *engine.Engine, driver Driver, options Options) (*Session, error) {
	options.Queues = cmp.Or(options.Queues, 1)
	options.IOTimeout = cmp.Or(options.IOTimeout, DefaultIOTimeout)
	options.ReconnectTimeout = cmp.Or(options.ReconnectTimeout, DefaultReconnectTimeout)
	if options.PollQueues == -1 {
		options.PollQueues = runtime.NumCPU()
	}
	s := &Session{engine: e, driver: driver, options: options}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	if err := s.open(ctx); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Session) open(ctx context.Context) error {
	o := &s.options
	switch {
	case o.PollQueues < 0 || o.PollQueues > runtime.NumCPU():
		return fmt.Errorf("cannot have %d poll queues: choose 0 to %d, the number of cores, or -1 for one per core", o.PollQueues, runtime.NumCPU())
	case o.Queues < 1 || o.Queues > MaxQueues:
		return fmt.Errorf("cannot have %d queues: choose 1 to %d", o.Queues, MaxQueues)
	}
	group := fmt.Sprint("session ", sessionCount.Add(1))
	for i := range o.Queues + o.PollQueues {
		l := &lane{session: s, polled: i >= o.Queues}
		var err error
		if l.polled {
			l.vector, err = s.engine.NewPolledVector(i - o.Queues)
		} else {
			l.placement, err = s.engine.Place(group, len(s.engine.Vectors()))
			l.vector = l.placement.Vector
		}
		if err != nil {
			return err
		}
		s.lanes = append(s.lanes, l)
	}
	var failure error
	var unreachable []*route
	for _, address := range o.Routes {
		r := s.newRoute(address)
		if err := s.start(ctx, r); errors.Is(err, errChanged) {
			return fmt.Errorf("%s serves a different volume than the other paths", address.Remote)
		} else if err != nil {
			failure, unreachable = cmp.Or(failure, err), append(unreachable, r)
		}
	}
	if len(unreachable) == len(o.Routes) {
		return failure
	}
	for _, r := range unreachable {
		s.keep(r, nil)
	}
	return nil
}

func (s *Session) newRoute(address engine.Route) *route {
	r := &route{Route: address, session: s, removed: make(chan struct{})}
	r.ctx, r.remove = context.WithCancel(s.ctx)
	return r
}

func (s *Session) start(ctx context.Context, r *route) error {
	p, err := r.connect(ctx)
	if err == nil {
		s.keep(r, p)
	}
	return err
}

func (s *Session) keep(r *route, p *Path) {
	s.mu.Lock()
	s.routes = append(s.routes, r)
	s.mu.Unlock()
	if p != nil {
		r.up(p)
	}
	s.background.Go(func() { r.maintain(p) })
}

// AddPath connects another route, with its poll queues, while I/O goes on.
func (s *Session) AddPath(ctx context.Context, address engine.Route) error {
	if !s.enter() {
		return ErrClosed
	}
	defer s.use.RUnlock()
	if slices.ContainsFunc(s.Paths(), func(p PathState) bool { return p.Route == address }) {
		return fmt.Errorf("%s is already a path", address.Remote)
	}
	r := s.newRoute(address)
	err := s.start(ctx, r)
	if err != nil {
		r.remove()
	}
	return err
}

// RemovePath closes a route, other than the last. Its requests move to the others.
func (s *Session) RemovePath(address engine.Route) error {
	s.mu.Lock()
	i := slices.IndexFunc(s.routes, func(r *route) bool { return r.Route == address })
	if i < 0 || len(s.routes) == 1 {
		s.mu.Unlock()
		return fmt.Errorf("%s is not a path, or is the only one", address.Remote)
	}
	r := s.routes[i]
	s.routes = slices.Delete(s.routes, i, i+1)
	s.mu.Unlock()
	r.remove()
	<-r.removed
	return nil
}

// PathState is a route and whether it works.
type PathState struct {
	Route     engine.Route
	Connected bool
}

// Paths returns the session's routes.
func (s *Session) Paths() (states []PathState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.routes {
		states = append(states, PathState{r.Route, r.current != nil})
	}
	return states
}

func (s *Session) livePaths() (paths []*Path) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.routes {
		if r.current != nil {
			paths = append(paths, r.current)
		}
	}
	return paths
}

func (s *Session) setCurrent(r *route, p *Path) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.current = p; p == nil {
		s.downSince = time.Now()
	}
}

// outage returns how long no path has worked, if none does.
func (s *Session) outage() (time.Duration, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.downSince), !slices.ContainsFunc(s.routes, func(r *route) bool { return r.current != nil })
}

// Driver returns the driver that the session was opened with.
func (s *Session) Driver() Driver { return s.driver }

// Info returns what the server last said of the volume.
func (s *Session) Info() Info { return *s.info.Load() }

func (s *Session) updateInfo(change func(*Info)) {
	for known := s.info.Load(); known != nil; known = s.info.Load() {
		next := *known
		if change(&next); s.info.CompareAndSwap(known, &next) {
			return
		}
	}
}

// end makes every request fail with cause, and closes all paths in the background.
func (s *Session) end(cause error) {
	for _, l := range s.lanes {
		l.vector.Call(func() { l.fail(cause) })
	}
	s.cancel()
}

// enter reports whether the lanes' loops may be used, until use.RUnlock.
func (s *Session) enter() bool {
	if s.use.RLock(); s.closed {
		s.use.RUnlock()
		return false
	}
	return true
}

// Close fails the requests in flight, and waits until none of their Data is in use.
func (s *Session) Close() {
	s.closeOnce.Do(func() {
		s.end(ErrClosed)
		s.use.Lock()
		defer s.use.Unlock()
		s.closed = true
		s.background.Wait()
		if closer, ok := s.driver.(io.Closer); ok {
			_ = closer.Close() // nothing is left that could be lost
		}
		for _, l := range s.lanes {
			l.vector.Call(func() { l.fail(ErrClosed) }) // after whatever was posted last
			if l.placement.Leave(); l.polled {
				l.vector.Stop()
			}
		}
	})
}
