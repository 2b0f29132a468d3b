package testbed

import (
	"bytes"
	"context"
	"net/netip"
	"net/url"
	"slices"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// NewEngine starts an engine of one vector that ends with the test.
func NewEngine(tb testing.TB) *engine.Engine {
	e, err := engine.New(engine.Config{Vectors: 1})
	Must(tb, err)
	tb.Cleanup(func() { Must(tb, e.Close(context.Background())) })
	return e
}

// RouteTo returns the way to the server in a URL.
func RouteTo(tb testing.TB, serverURL string) engine.Route {
	u, err := url.Parse(serverURL)
	Must(tb, err)
	return engine.Route{Remote: netip.MustParseAddrPort(u.Host)}
}

// AwaitIdle waits until a server holds no connection and no buffer.
func AwaitIdle(tb testing.TB, server *millrace.Server) {
	tb.Helper()
	Eventually(tb, "the server holds nothing", func() bool {
		return !slices.ContainsFunc(server.Vectors(), func(v millrace.VectorStats) bool { return v.Connections+v.BufferBytes+v.CQReserved > 0 })
	})
}

// Peer is one end of an RDMA or TCP connection, which sends whatever a test says.
type Peer struct {
	*engine.Endpoint
	send     func([]byte)
	conn     *engine.Conn // nil on TCP
	messages chan []byte  // those beyond its room are dropped
}

const peerDepth = 256

func newPeer() *Peer { return &Peer{messages: make(chan []byte, peerDepth)} }

func (p *Peer) options(privateData []byte) engine.Options {
	return engine.Options{
		PrivateData: privateData, ReadsIn: 1, SendDepth: 16, ReceiveDepth: 16, ReceiveSize: engine.SharedReceiveSize,
		Attach: func(conn *engine.Conn) engine.Handler {
			p.Endpoint, p.conn, p.send = &conn.Endpoint, conn, func(message []byte) { conn.Send(nil, rdma.Local{Bytes: message}, nil) }
			return peerHandler{p}
		},
	}
}

type peerHandler struct{ *Peer }

func (h peerHandler) Received(m engine.Message) { h.Receive(m.Data) }
func (h peerHandler) Placed()                   {}
func (h peerHandler) Closed(error)              { close(h.messages) }

func (h peerHandler) Receive(p []byte) int {
	select {
	case h.messages <- bytes.Clone(p):
	default:
	}
	return len(p)
}

// DialRDMA connects, and accepts only one RDMA READ at a time.
func DialRDMA(tb testing.TB, e *engine.Engine, route engine.Route, privateData []byte) (*Peer, error) {
	p := newPeer()
	_, _, err := e.Vectors()[0].Dial(tb.Context(), route, p.options(privateData))
	return p, err
}

// Listen accepts TCP, and RDMA with the private data, on loopback until the engine ends.
func Listen(tb testing.TB, e *engine.Engine, privateData []byte) (engine.Route, <-chan *Peer) {
	arrivals := make(chan *Peer, 16)
	l, err := e.Listen(netip.MustParseAddrPort("127.0.0.1:0"), engine.Software, engine.Service{
		Admit: func(access.Peer) error { return nil },
		RDMA: func(in *engine.Incoming) {
			p := newPeer()
			if _, err := in.Accept(p.options(privateData), nil); err == nil {
				arrivals <- p
			}
		},
		TCP: func(conn *engine.TCPConn) engine.TCPHandler {
			p := newPeer()
			p.Endpoint, p.send = &conn.Endpoint, conn.Stream.Copy
			arrivals <- p
			return peerHandler{p}
		},
	})
	Must(tb, err)
	return engine.Route{Remote: l.Address}, arrivals
}

// Send does nothing once the connection has ended.
func (p *Peer) Send(message []byte) {
	p.Vector.Call(func() {
		select {
		case <-p.Gone():
		default:
			p.send(message)
		}
	})
}

// Next returns the next message, or nil at the end of the connection.
func (p *Peer) Next(tb testing.TB) []byte {
	tb.Helper()
	select {
	case message := <-p.messages:
		return message
	case <-time.After(Patience):
		tb.Fatal("the other end neither sent anything nor hung up")
		return nil
	}
}

// Expose lets the other end of an RDMA connection read and write memory.
func (p *Peer) Expose(memory []byte) rdma.Remote {
	var lease engine.Lease
	p.Vector.Call(func() {
		if !p.conn.Closing() {
			p.conn.Lease(&lease, memory, rdma.RemoteRead|rdma.RemoteWrite, nil)
		}
	})
	return lease.Remote
}

// AwaitEnd waits until the connection is gone.
func (p *Peer) AwaitEnd(tb testing.TB) {
	tb.Helper()
	select {
	case <-p.Gone():
	case <-time.After(Patience):
		tb.Fatal("the connection goes on")
	}
}
