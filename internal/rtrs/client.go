package rtrs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// controlChunk is kept for user messages, so that a path can be set up while I/O holds all the others.
const controlChunk = 0

// Probes start soon, for a server that answers at once, and slow down, since Linux's logs each one.
const (
	minProbeInterval = 5 * time.Millisecond
	maxProbeInterval = time.Second
	probeTimeout     = 3 * time.Second
)

// ClientSession is what a client's paths share. Its methods are safe for concurrent use, off the loops.
type ClientSession struct {
	engine     *engine.Engine
	id         uuid.UUID
	name       string
	ctx        context.Context
	cancel     context.CancelFunc
	background sync.WaitGroup
	exchanging chan struct{} // whoever has filled it owns controlChunk

	mu      sync.Mutex
	depth   int
	permits *permits
	live    []*ClientPath
	proven  map[engine.Route]bool // the routes that are known to lead to the session's server
}

// NewClientSession does no I/O. Without a name it makes one up.
func NewClientSession(e *engine.Engine, name string) *ClientSession {
	s := &ClientSession{engine: e, id: uuid.New(), name: name, exchanging: make(chan struct{}, 1), proven: map[engine.Route]bool{}}
	if name == "" {
		s.name = "millrace-" + s.id.String()
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// Close follows that of all paths.
func (s *ClientSession) Close() error {
	s.cancel()
	s.background.Wait()
	return nil
}

// mayCreate says whether a route may start the session on its server. Any other must find it there, or it
// could lead to another server, with another volume of the same name.
func (s *ClientSession) mayCreate(route engine.Route) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.live) == 0 && (len(s.proven) == 0 || s.proven[route])
}

// agree checks that all paths have the same number of chunks.
func (s *ClientSession) agree(depth int) (*permits, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.permits == nil {
		s.depth, s.permits = depth, newPermits(controlChunk+1, depth)
	}
	if depth != s.depth {
		return nil, fmt.Errorf("the server's queue depth has changed from %d to %d: open the device anew", s.depth, depth)
	}
	return s.permits, nil
}

func (s *ClientSession) add(p *ClientPath) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.live, s.proven[p.route] = append(s.live, p), true
}

func (s *ClientSession) remove(p *ClientPath) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.live = slices.DeleteFunc(slices.Clone(s.live), func(other *ClientPath) bool { return other == p })
}

func (s *ClientSession) livePaths() []*ClientPath {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.live
}

// reclaim frees the chunks that were in flight on a failed path, once the server is done with that path.
// Linux's server has one memory for all paths, so an earlier reuse could feed an old write new data.
func (s *ClientSession) reclaim(failed *ClientPath, chunks []int) {
	for interval := minProbeInterval; ; {
		if live := s.livePaths(); len(live) > 0 {
			if slices.ContainsFunc(live, func(via *ClientPath) bool { return s.probe(failed, via) }) {
				break
			}
			interval = min(4*interval, maxProbeInterval)
		}
		select {
		case <-s.ctx.Done():
			return
		case <-time.After(interval):
		}
	}
	for _, chunk := range chunks {
		failed.permits.put(chunk)
	}
	close(failed.forgotten)
}

// probe reports whether the server has forgotten a path, by asking for a new one under its id. Linux's server
// answers ECONNRESET until the old one's I/O has ended. Ours ends the old one first.
func (s *ClientSession) probe(failed, via *ClientPath) bool {
	ctx, cancel := context.WithTimeout(s.ctx, probeTimeout)
	defer cancel()
	request := connectRequest{count: 1, path: failed.id, session: s.id}
	conn, _, err := via.vector.Dial(ctx, via.route, engine.Options{
		PrivateData: request.encode(), SendDepth: 1, ReceiveDepth: 1, PeerCannotRetry: true,
		Attach: func(*engine.Conn) engine.Handler { return deaf{} },
	})
	if err == nil {
		conn.Shut(engine.ErrFinished)
		return true
	}
	errno := refusalOf(err)
	return errno == unix.EEXIST || errno == unix.ENXIO
}

type deaf struct{}

func (deaf) Received(engine.Message) {}
func (deaf) Closed(error)            {}

// refusalOf returns the code with which a server refused a connection, or 0.
func refusalOf(err error) unix.Errno {
	if refusal, ok := errors.AsType[*rdma.RejectedError](err); ok {
		reply, _ := decodeConnectReply(refusal.PrivateData) // has no code if it is not RTRS
		return reply.errno
	}
	return 0
}

func explainRefusal(err error, software bool) error {
	switch errno := refusalOf(err); errno {
	case 0:
		if _, refused := errors.AsType[*rdma.RejectedError](err); refused && software { // as Linux's server does on siw
			return fmt.Errorf("%w without a reason: %w", err, ErrNoImmediate)
		}
		return err
	case unix.ENXIO:
		return fmt.Errorf("%w: it does not have this session, so this path leads to another server than the first", err)
	case unix.EEXIST:
		return fmt.Errorf("%w: the session already has a path between these two addresses", err)
	case unix.EOPNOTSUPP:
		return fmt.Errorf("%w: %w", err, ErrNoImmediate)
	default:
		return fmt.Errorf("%w with RTRS error %d (%s): see its log", err, int(errno), errno.Error())
	}
}
