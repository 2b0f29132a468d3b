package engine_test

import (
	"context"
	"errors"
	"flag"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/rdma/ibverbs"
	"github.com/millrace-storage/millrace/internal/rdma/iwarp"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/testbed"
)

var card = flag.String("card", "", "run on the RDMA card with this address, instead of in software")

func TestMain(m *testing.M) {
	engine.LoadCards = ibverbs.Load
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("os.(*rawConn).Read")) // a card's event readers last as long as the process
}

const queueDepth = 64

// peer is a handler that hands messages to a function.
type peer struct {
	conn      *engine.Conn
	onMessage func(*peer, []byte)
	received  atomic.Int64
}

func (p *peer) Received(m engine.Message) {
	p.conn.Established()
	if p.onMessage != nil {
		p.onMessage(p, m.Data)
	}
	p.received.Add(1)
}

func (*peer) Closed(error) {}

func (p *peer) options(sendDepth int) engine.Options {
	return engine.Options{
		SendDepth: sendDepth, ReceiveDepth: queueDepth, ReceiveSize: 64,
		Attach: func(c *engine.Conn) engine.Handler { p.conn = c; return p },
	}
}

func (p *peer) send(count int, message string) {
	p.conn.Vector.Call(func() {
		for range count {
			p.conn.Send([]byte(message), rdma.Local{}, nil)
		}
	})
}

func (p *peer) await(t *testing.T, count int) {
	t.Helper()
	testbed.Eventually(t, "all messages arrive", func() bool { return p.received.Load() >= int64(count) })
	if got := p.received.Load(); got != int64(count) {
		t.Fatalf("%d messages arrived, not %d", got, count)
	}
}

func (p *peer) close() {
	p.conn.End(engine.ErrFinished)
	<-p.conn.Gone()
}

func echo(p *peer, data []byte) { p.conn.Send(data, rdma.Local{}, nil) }

// rig is a server that echoes, and a client. Neither spins, so a lost wake-up hangs a test.
type rig struct {
	t              *testing.T
	server, client *engine.Engine
	route          engine.Route
	accepted       chan *peer
}

func start(t *testing.T, config engine.Config) *engine.Engine {
	e, err := engine.New(config)
	testbed.Must(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
		defer cancel()
		testbed.Must(t, e.Close(ctx))
	})
	return e
}

func newRig(t *testing.T, config engine.Config) *rig {
	r := &rig{t: t, server: start(t, config), client: start(t, engine.Config{Vectors: 1}), accepted: make(chan *peer, 1024)}
	address, fabric := netip.MustParseAddr("127.0.0.1"), engine.Software
	if *card != "" {
		address, fabric = netip.MustParseAddr(*card), engine.Hardware
	}
	l, err := r.server.Listen(netip.AddrPortFrom(address, 0), fabric, engine.Service{
		Admit: func(access.Peer) error { return nil },
		RDMA: func(in *engine.Incoming) {
			p := &peer{onMessage: echo}
			if _, err := in.Accept(p.options(queueDepth), nil); err == nil {
				r.accepted <- p
			}
		},
	})
	testbed.Must(t, err)
	r.route = engine.Route{Remote: l.Address, Fabric: fabric}
	return r
}

func (r *rig) dial(sendDepth int) (client, server *peer) {
	r.t.Helper()
	client = &peer{}
	_, _, err := r.client.Vectors()[0].Dial(r.t.Context(), r.route, client.options(sendDepth))
	testbed.Must(r.t, err)
	select {
	case server = <-r.accepted:
	case <-time.After(testbed.Patience):
		r.t.Fatal("the server did not accept")
	}
	server.conn.Vector.Call(server.conn.Established)
	return client, server
}

// limitedLink is a real link on a card that is made to look smaller, or to fail.
type limitedLink struct {
	rdma.Link
	maxCQ  int
	failQP bool
	script *scriptedQP
}

type limitedDevice struct {
	rdma.Device
	maxCQ  int
	script *scriptedQP
}

func (l limitedLink) Device() rdma.Device { return limitedDevice{l.Link.Device(), l.maxCQ, l.script} }

var errNoQP = errors.New("no QP")

func (l limitedLink) NewQP(config rdma.QPConfig) (rdma.QP, error) {
	if l.failQP {
		return nil, errNoQP
	}
	if l.script == nil {
		return l.Link.NewQP(config)
	}
	var err error
	config.CQ = config.CQ.(scriptedCQ).CQ
	l.script.QP, err = l.Link.NewQP(config)
	return l.script, err
}

// scriptedQP swallows sends, and lets a test complete them in any order.
type scriptedQP struct {
	rdma.QP
	posted []uint64
	ready  []rdma.Completion
}

func (q *scriptedQP) PostSend(s *rdma.Send) { q.posted = append(q.posted, s.ID) }

type scriptedCQ struct {
	rdma.CQ
	script *scriptedQP
}

func (c scriptedCQ) Poll(into []rdma.Completion) int {
	n := copy(into, c.script.ready)
	c.script.ready = c.script.ready[n:]
	return n + c.CQ.Poll(into[n:])
}

func (d limitedDevice) NewCQ(loop *reactor.Loop, vector, entries int, poll func()) (rdma.CQ, error) {
	cq, err := d.Device.NewCQ(loop, vector, entries, poll)
	if d.script != nil {
		cq = scriptedCQ{cq, d.script}
	}
	return cq, err
}

func (d limitedDevice) Caps() rdma.Caps {
	caps := d.Device.Caps()
	caps.MaxCQ = d.maxCQ
	return caps
}

// watchedLink tells when its handshake begins.
type watchedLink struct {
	rdma.Link
	connecting func()
}

func (l watchedLink) Connect(ctx context.Context, params rdma.Params) (rdma.Params, error) {
	l.connecting()
	return l.Link.Connect(ctx, params)
}

func (r *rig) resolve() rdma.Link {
	dial := iwarp.Dialer{}.Dial
	if *card != "" {
		cards, err := ibverbs.Load()
		testbed.Must(r.t, err)
		dial = cards.Dial
	}
	link, err := dial(r.t.Context(), netip.Addr{}, r.route.Remote)
	testbed.Must(r.t, err)
	return link
}

func (r *rig) dialLimited(v *engine.Vector, limits limitedLink, sendDepth int) (*peer, error) {
	limits.Link = r.resolve()
	p := &peer{}
	_, _, err := v.Connect(r.t.Context(), limits, p.options(sendDepth))
	return p, err
}

func total(e *engine.Engine, figure func(engine.Stats) int) (sum int) {
	for _, v := range e.Vectors() {
		sum += figure(v.Snapshot())
	}
	return sum
}

func connections(s engine.Stats) int { return s.Connections }
func reserved(s engine.Stats) int    { return s.CQReserved }
