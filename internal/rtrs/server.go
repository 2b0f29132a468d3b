package rtrs

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

const maxPaths = 128

var errReplaced = fmt.Errorf("%w: the client has given the path up", engine.ErrFinished)

// SessionHandler is the user of one session. Its methods must not block.
type SessionHandler interface {
	// Join is called on the loop of each new connection.
	Join(*engine.Conn) ConnHandler
	// Closed follows the Closed of its last connection.
	Closed()
}

// ConnHandler is the user of one connection, and is called on its loop.
type ConnHandler interface {
	// Serve leads to one Reply, now or later. When it returns, a write must have its place in the order of
	// writes, since failover relies on that.
	Serve(*Request)
	Closed()
}

// Server accepts sessions.
type Server struct {
	engine     *engine.Engine
	newHandler func(*ServerSession) SessionHandler

	mu       sync.Mutex // taken before a path's
	sessions map[uuid.UUID]*ServerSession
	names    map[string]*ServerSession
}

// ServerSession is one client's paths. It lasts as long as any of them. Any goroutine may use it.
type ServerSession struct {
	id      uuid.UUID
	name    string // under the server's mutex
	depth   int
	handler SessionHandler
	paths   atomic.Pointer[[]*serverPath] // replaced under the server's mutex
}

// NewServer returns a server that calls newHandler for each session.
func NewServer(e *engine.Engine, newHandler func(*ServerSession) SessionHandler) *Server {
	return &Server{engine: e, newHandler: newHandler, sessions: map[uuid.UUID]*ServerSession{}, names: map[string]*ServerSession{}}
}

// End closes all of the session's paths, without waiting.
func (s *ServerSession) End(cause error) {
	for _, p := range *s.paths.Load() {
		p.end(cause)
	}
}

// Announce tells a Millrace client that there is news. To Linux it is an ordinary heartbeat.
func (s *ServerSession) Announce() {
	for _, p := range *s.paths.Load() {
		p.mu.Lock()
		if c := p.conns[0]; c != nil {
			c.conn.Vector.Post(reactor.Func(func() { c.heartbeat.send(kindHeartbeat | heartbeatNews) }))
		}
		p.mu.Unlock()
	}
}

// Accept is an engine.Service's RDMA. It refuses with the codes that Linux's server uses.
func (s *Server) Accept(in *engine.Incoming) {
	p, index, errno, err := s.admit(in)
	if err != nil {
		in.Reject(connectReply{errno: errno}.encode(), err)
		return
	}
	attached := false
	options := engine.Options{
		PrivateData: connectReply{geometry: p.geometry}.encode(), Realm: p.realm,
		SendDepth: 2 * p.depth, ReceiveDepth: p.depth + 2, // a heartbeat and an answer to one
		Attach: func(conn *engine.Conn) engine.Handler {
			attached = true
			return p.attach(conn, index)
		},
	}
	if index == 0 {
		options.ReceiveSize = infoRequestSize
	}
	_, _ = in.Accept(options, connectReply{errno: unix.ENOMEM}.encode()) // the engine logs a failure
	if !attached {
		p.leave()
	}
}

// admit finds or makes the path of a new connection, and counts the connection among its users.
func (s *Server) admit(in *engine.Incoming) (p *serverPath, index int, errno unix.Errno, err error) {
	request, err := decodeConnectRequest(in.Offer.PrivateData)
	if err != nil {
		return nil, 0, unix.ECONNRESET, err
	}
	if !in.Device.Caps().Immediate {
		return nil, 0, unix.EOPNOTSUPP, ErrNoImmediate
	}
	p = s.find(&request)
	if request.index > 0 {
		if p == nil || !p.reserve(&request, in.Device) {
			return nil, 0, unix.ECONNRESET, fmt.Errorf("connection %d belongs to no path that is being set up", request.index)
		}
		return p, request.index, 0, nil
	}
	if p != nil { // the client has noticed a failure first
		p.end(errReplaced)
		<-p.gone
	}
	if request.count == 1 { // see ClientSession.probe
		return nil, 0, unix.EEXIST, errors.New("the client only asked whether a failed path is gone")
	}
	p, errno, err = s.addPath(&request, in.Device)
	if err != nil {
		return nil, 0, errno, err
	}
	if err := p.allocate(); err != nil {
		p.leave()
		return nil, 0, unix.ENOMEM, err
	}
	return p, 0, 0, nil
}

func (s *Server) find(request *connectRequest) *serverPath {
	s.mu.Lock()
	defer s.mu.Unlock()
	if session := s.sessions[request.session]; session != nil {
		for _, p := range *session.paths.Load() {
			if p.id == request.path {
				return p
			}
		}
	}
	return nil
}

func (s *Server) addPath(request *connectRequest, device rdma.Device) (*serverPath, unix.Errno, error) {
	g := geometryFor(device.Caps(), lockableMemory())
	s.mu.Lock()
	defer s.mu.Unlock()
	session := s.sessions[request.session]
	if session == nil {
		if !request.mayCreate {
			return nil, unix.ENXIO, errors.New("a path was added to a session that this server does not have")
		}
		session = &ServerSession{id: request.session, depth: g.depth}
		session.paths.Store(new([]*serverPath))
		session.handler, s.sessions[session.id] = s.newHandler(session), session
	}
	paths := *session.paths.Load()
	if len(paths) >= maxPaths {
		return nil, unix.ECONNRESET, fmt.Errorf("a session has at most %d paths", maxPaths)
	}
	g.depth = session.depth // a client numbers chunks per session
	p := newServerPath(s, session, request, device, g)
	paths = append(slices.Clone(paths), p)
	session.paths.Store(&paths)
	return p, 0, nil
}

func (s *Server) removePath(p *serverPath) {
	s.mu.Lock()
	defer s.mu.Unlock()
	session := p.session
	paths := slices.DeleteFunc(slices.Clone(*session.paths.Load()), func(other *serverPath) bool { return other == p })
	if session.paths.Store(&paths); len(paths) == 0 {
		delete(s.sessions, session.id)
		delete(s.names, session.name)
		session.handler.Closed()
	}
}

func (s *Server) claimName(session *ServerSession, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if other := s.names[name]; other != nil && other != session {
		return fmt.Errorf("another session is already named %q", name)
	}
	delete(s.names, session.name)
	session.name, s.names[name] = name, session
	return nil
}
