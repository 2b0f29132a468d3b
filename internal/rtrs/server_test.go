package rtrs

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const patience = time.Minute

// bed is a server that answers every request at once, and clients that send whatever a test likes.
type bed struct {
	*testing.T
	engine *engine.Engine
	route  engine.Route
	served atomic.Int32
}

func (b *bed) Join(*engine.Conn) ConnHandler { return b }
func (*bed) Closed()                         {}

func (b *bed) Serve(r *Request) {
	b.served.Add(1)
	r.Reply(0, rdma.Local{})
}

func newBed(t *testing.T) *bed {
	e, err := engine.New(engine.Config{Vectors: 2})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = e.Close(context.Background()) })
	b := &bed{T: t, engine: e}
	server := NewServer(e, func(*ServerSession) SessionHandler { return b })
	l, err := e.Listen(netip.MustParseAddrPort("127.0.0.1:0"), engine.Software, engine.Service{Admit: func(access.Peer) error { return nil }, RDMA: server.Accept})
	if err != nil {
		t.Fatal(err)
	}
	b.route = engine.Route{Remote: l.Address}
	return b
}

// peer is connection 0 of a path.
type peer struct {
	geometry
	conn     *engine.Conn
	messages chan engine.Message
	chunks   []rdma.Remote
}

func (p *peer) Received(m engine.Message) {
	if m.Data = append([]byte(nil), m.Data...); m.Immediate != kindHeartbeat {
		p.messages <- m
	}
}

func (p *peer) Closed(error) { close(p.messages) }

func (b *bed) dial(greeting []byte) (*peer, error) {
	p := &peer{messages: make(chan engine.Message, 8)}
	conn, accepted, err := b.engine.Vectors()[0].Dial(b.Context(), b.route, engine.Options{
		PrivateData: greeting, SendDepth: 8, ReceiveDepth: 8, ReceiveSize: 64,
		Attach: func(*engine.Conn) engine.Handler { return p },
	})
	if err != nil {
		return nil, err
	}
	reply, err := decodeConnectReply(accepted.PrivateData)
	p.conn, p.geometry = conn, reply.geometry
	return p, err
}

// next returns the server's next message, or false once it has hung up.
func (b *bed) next(p *peer) (engine.Message, bool) {
	b.Helper()
	select {
	case m, open := <-p.messages:
		return m, open
	case <-time.After(patience):
		b.Fatal("the server neither answered nor hung up")
		return engine.Message{}, false
	}
}

// open sets up a path. It has no chunks if the server has refused the name.
func (b *bed) open(session, path uuid.UUID, name string) *peer {
	b.Helper()
	request := connectRequest{count: 2, path: path, session: session, mayCreate: true}
	p, err := b.dial(request.encode())
	if request.index++; err == nil {
		_, err = b.dial(request.encode())
	}
	if err != nil {
		b.Fatal(err)
	}
	p.conn.Vector.Call(func() { p.conn.Send(encodeInfoRequest(name), rdma.Local{}, nil) })
	if m, ok := b.next(p); ok {
		if p.chunks, err = decodeInfoReply(m.Data, p.geometry); err != nil {
			b.Fatal(err)
		}
	}
	return p
}

func (b *bed) openAnother() *peer { return b.open(uuid.New(), uuid.New(), uuid.NewString()) }

var aWrite = header{write: true, messageSize: 4}.append([]byte("text"))

func (p *peer) send(payload []byte, to rdma.Remote, chunk, offset int) {
	p.conn.Vector.Call(func() { p.conn.WriteImmediate(payload, rdma.Local{}, to, uint32(chunk<<p.offsetBits()|offset), nil) })
}

func (b *bed) expectReply(p *peer, chunk int) {
	b.Helper()
	if m, ok := b.next(p); !ok || m.Immediate != encodeReply(chunk, 0) {
		b.Fatalf("got %+v, and connected is %v", m, ok)
	}
}

func TestRefusalsHaveLinuxsCodes(t *testing.T) {
	b := newBed(t)
	valid := connectRequest{count: 2, path: uuid.New(), session: uuid.New(), mayCreate: true}
	for name, c := range map[string]struct {
		at    int
		value byte
		want  unix.Errno
	}{
		"magic": {2, 0, unix.ECONNRESET}, "version": {5, 3, unix.ECONNRESET}, "index": {6, 2, unix.ECONNRESET},
		"no first connection": {6, 1, unix.ECONNRESET}, "count": {9, 0x20, unix.ECONNRESET}, "unknown session": {44, 0, unix.ENXIO},
	} {
		greeting := valid.encode()
		greeting[c.at] = c.value
		if _, err := b.dial(greeting); refusalOf(err) != c.want {
			t.Errorf("%s: got %v (%v), want %v", name, refusalOf(err), err, c.want)
		}
	}
	if _, err := b.dial(valid.encode()[:40]); refusalOf(err) != unix.ECONNRESET {
		t.Errorf("a short greeting: %v", err)
	}
}

func TestBadNamesEndThePath(t *testing.T) {
	b := newBed(t)
	b.open(uuid.New(), uuid.New(), "taken")
	for _, name := range []string{"taken", "", "a/b", "a.b"} {
		if b.open(uuid.New(), uuid.New(), name).chunks != nil {
			t.Errorf("%q was accepted", name)
		}
	}
}

func TestABadRequestEndsOnlyItsPath(t *testing.T) {
	b := newBed(t)
	bystander := b.openAnother()
	for name, misbehave := range map[string]func(p *peer){
		"an offset past the chunk": func(p *peer) { p.send(aWrite, p.chunks[0], 0, p.chunkSize()+1) },
		"a header that is cut off": func(p *peer) { p.send(aWrite, p.chunks[0], 0, p.chunkSize()-1) },
		"a chunk past the last":    func(p *peer) { p.send(aWrite, p.chunks[0], p.depth, 4) },
		"no header":                func(p *peer) { p.send(aWrite, p.chunks[0], 0, 100) },
		"a message before a chunk": func(p *peer) { p.send(aWrite[4:], p.chunks[0], 0, 0) },
		"another session's memory": func(p *peer) { p.send(aWrite, bystander.chunks[0], 0, 4) },
	} {
		p := b.openAnother()
		misbehave(p)
		if m, open := b.next(p); open || b.served.Load() != 0 {
			t.Errorf("%s: got %+v, and %d were served", name, m, b.served.Load())
		}
	}
	bystander.send(aWrite, bystander.chunks[3], 3, 4)
	b.expectReply(bystander, 3)
	bystander.send(nil, rdma.Remote{}, 0, 4) // finds nothing, unless the other session's write got through
	if m, open := b.next(bystander); open {
		t.Errorf("another session wrote to this one's chunk: %+v", m)
	}
}

// The first attempt is in its chunk, but its immediate is late, as it is behind a busy vector.
func TestARetryIsNotAnsweredBeforeItsFirstAttemptIsInOrder(t *testing.T) {
	for _, arrives := range []bool{true, false} {
		b := newBed(t)
		session := uuid.New()
		first, second := b.open(session, uuid.New(), "s"), b.open(session, uuid.New(), "s")
		first.conn.Vector.Call(func() {
			first.conn.Write(aWrite, rdma.Local{}, first.chunks[5], nil)
			first.conn.WriteImmediate(nil, rdma.Local{}, rdma.Remote{}, kindHeartbeat, nil)
		})
		b.next(first) // the answer proves that the write is in place
		start := time.Now()
		second.send(aWrite, second.chunks[5], 5, 4)
		if arrives {
			time.Sleep(20 * time.Millisecond)
			if len(second.messages) > 0 && time.Since(start) < twinPatience {
				t.Fatal("the retry was answered first")
			}
			first.send(nil, rdma.Remote{}, 5, 4)
		}
		b.expectReply(second, 5)
		if _, open := b.next(first); open && (!arrives || b.served.Load() != 2) {
			t.Errorf("the first path is still open, and %d attempts were served", b.served.Load())
		}
	}
}

func TestAPathsIDEndsItsPredecessor(t *testing.T) {
	b := newBed(t)
	session, path := uuid.New(), uuid.New()
	old := b.open(session, path, "s")
	renewed := b.open(session, path, "s")
	if _, open := b.next(old); open || renewed.chunks == nil {
		t.Fatal("a reconnect did not replace the path")
	}
	_, err := b.dial(connectRequest{count: 1, path: path, session: session}.encode())
	if _, open := b.next(renewed); open || !errors.Is(refusalOf(err), unix.EEXIST) {
		t.Fatalf("a probe did not end the path: %v", err)
	}
}
