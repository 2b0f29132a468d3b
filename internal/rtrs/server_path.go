package rtrs

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/rdma"
)

var errPathEnded = fmt.Errorf("%w: another connection of its path has ended", engine.ErrFinished)

// geometryFor chooses chunks. In software they cost nothing until they are touched. A card pins them, so
// there a path takes at most a quarter of what may be locked.
func geometryFor(caps rdma.Caps, lockable uint64) geometry {
	g := geometry{depth: 256, maxData: 512 << 10, maxHeader: 4 << 10}
	if caps.Software {
		return g
	}
	if g.maxData = 128 << 10; uint64(g.depth*g.chunkSize()) > lockable/4 {
		g.maxData = 64 << 10
		g.depth = min(max(int(lockable/4)/g.chunkSize(), 4), g.depth)
	}
	return g
}

func lockableMemory() uint64 {
	var limit unix.Rlimit
	if unix.Geteuid() == 0 || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return math.MaxUint64
	}
	return limit.Cur
}

// serverPath is one path's connections and chunks. The chunks are its own, in a realm of its own, so that
// a request which fails over cannot touch the memory that its first attempt is still using.
type serverPath struct {
	geometry
	server     *Server
	session    *ServerSession
	id         uuid.UUID
	reconnects uint16
	device     rdma.Device
	realm      *engine.Realm
	gone       chan struct{} // closed when none of its requests can start any more

	memory   rdma.Local
	remote   rdma.Remote
	requests []Request   // by chunk
	ready    atomic.Bool // the client has been told where the chunks are
	carried  atomic.Bool // an immediate has arrived

	mu       sync.Mutex
	conns    []*serverConn
	reserved []bool
	users    int // connections, and those being accepted
	cause    error
}

// newServerPath reserves connection 0.
func newServerPath(s *Server, session *ServerSession, request *connectRequest, device rdma.Device, g geometry) *serverPath {
	p := &serverPath{
		geometry: g, server: s, session: session, id: request.path, reconnects: request.reconnects, device: device,
		realm: s.engine.NewRealm(0), gone: make(chan struct{}),
		conns: make([]*serverConn, request.count), reserved: make([]bool, request.count), users: 1,
	}
	p.reserved[0] = true
	return p
}

func (p *serverPath) allocate() error {
	memory, err := offheap.Alloc(p.depth * p.chunkSize())
	if err != nil {
		return err
	}
	region, err := p.realm.Register(p.device, memory, rdma.RemoteWrite|rdma.PassThrough)
	if err != nil {
		offheap.Free(memory)
		return err
	}
	p.memory, p.remote, p.requests = rdma.Local{Bytes: memory, Key: region.LocalKey()}, region.Remote(), make([]Request, p.depth)
	p.realm.AtEnd(func() {
		region.Close()
		for _, v := range p.server.engine.Vectors() {
			v.Call(func() {}) // it may be looking for a twin here
		}
		offheap.Free(memory)
	})
	return nil
}

func (p *serverPath) chunk(index int) rdma.Local {
	return p.memory.Slice(index*p.chunkSize(), (index+1)*p.chunkSize())
}

func (p *serverPath) reserve(request *connectRequest, device rdma.Device) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cause != nil || p.conns[0] == nil || device != p.device ||
		request.reconnects != p.reconnects || request.count != len(p.conns) || p.reserved[request.index] {
		return false
	}
	p.reserved[request.index] = true
	p.users++
	return true
}

func (p *serverPath) attach(conn *engine.Conn, index int) *serverConn {
	c := &serverConn{path: p, conn: conn, index: index, handler: p.session.handler.Join(conn)}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conns[index] = c; p.cause != nil {
		conn.End(p.cause)
	}
	return c
}

// start answers the info request, which comes once all connections are up.
func (p *serverPath) start(c *serverConn, message []byte) error {
	name, err := decodeInfoRequest(message)
	if err != nil {
		return err
	}
	p.mu.Lock()
	conns := slices.Clone(p.conns)
	p.mu.Unlock()
	if slices.Contains(conns, nil) {
		return errors.New("an info request came before all connections of its path")
	}
	if err := p.server.claimName(p.session, name); err != nil {
		return err
	}
	for _, member := range conns {
		member.establish()
	}
	p.ready.Store(true)
	c.conn.Send(encodeInfoReply(p.remote), rdma.Local{}, nil)
	c.heartbeat.start(c.conn)
	return nil
}

// end closes all connections. Only one of them reports the cause.
func (p *serverPath) end(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cause != nil {
		return
	}
	p.cause = errPathEnded
	for _, c := range p.conns {
		if c != nil {
			c.conn.End(cause)
			cause = errPathEnded
		}
	}
}

// leave is the end of one connection, and so of the path.
func (p *serverPath) leave() {
	p.end(errPathEnded)
	p.mu.Lock()
	p.users--
	last := p.users == 0
	p.mu.Unlock()
	if last {
		p.server.removePath(p)
		close(p.gone)
		p.realm.Release() // on a loop, that connection still holds it
	}
}
