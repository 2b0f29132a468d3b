package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"net/netip"
	"testing"
	"time"

	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/rdma/ibverbs"
	"github.com/millrace-storage/millrace/internal/rdma/iwarp"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/stream"
	"github.com/millrace-storage/millrace/internal/testbed"
)

var card = flag.String("card", "", "run the suite on the RDMA card with this address, instead of in software")

const (
	depth      = 32
	memorySize = 1 << 20
	slotSize   = 1024
)

// network connects two links of one provider.
type network func(t *testing.T) (dialled rdma.Link, incoming <-chan rdma.Link)

func software(dialer iwarp.Dialer) network {
	return func(t *testing.T) (rdma.Link, <-chan rdma.Link) {
		listener, err := stream.Listen(t.Context(), netip.MustParseAddrPort("127.0.0.1:0"))
		testbed.Must(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		incoming := make(chan rdma.Link, 1)
		go func() {
			if conn, err := listener.AcceptTCP(); err == nil {
				if link, err := iwarp.Incoming(conn); err == nil {
					incoming <- link
				}
			}
		}()
		link, err := dialer.Dial(t.Context(), netip.Addr{}, netip.MustParseAddrPort(listener.Addr().String()))
		testbed.Must(t, err)
		return link, incoming
	}
}

func hardware(t *testing.T) (rdma.Link, <-chan rdma.Link) {
	provider, err := ibverbs.Load()
	testbed.Must(t, err)
	incoming := make(chan rdma.Link, 1)
	listener, err := provider.Listen(netip.AddrPortFrom(netip.MustParseAddr(*card), 0), func(l rdma.Link) { incoming <- l })
	testbed.Must(t, err)
	t.Cleanup(listener.Close)
	link, err := provider.Dial(t.Context(), netip.Addr{}, listener.Address())
	testbed.Must(t, err)
	return link, incoming
}

// end is one side of a connection, on a loop that never spins: every completion has to wake it.
type end struct {
	t           *testing.T
	loop        *reactor.Loop
	caps        rdma.Caps
	domain      rdma.Domain
	cq          rdma.CQ
	qp          rdma.QP
	receiver    rdma.Receiver
	memory      []byte
	region      rdma.Region
	completions chan rdma.Completion
	stopped     chan struct{}
	cleanup     []func()
}

func (e *end) Arm() { e.cq.Arm() }

func (e *end) Poll() bool {
	var batch [4]rdma.Completion
	n := e.cq.Poll(batch[:])
	for _, c := range batch[:n] {
		c.Message = bytes.Clone(c.Message)
		e.completions <- c
	}
	return n > 0
}

func newEnd(t *testing.T, link rdma.Link, shared bool) *end {
	e := &end{t: t, caps: link.Device().Caps(), completions: make(chan rdma.Completion, 8*depth), stopped: make(chan struct{})}
	var err error
	e.loop, err = reactor.New(false)
	testbed.Must(t, err)
	e.domain, err = link.Device().NewDomain()
	testbed.Must(t, err)
	e.cq, err = link.Device().NewCQ(e.loop, 0, 4*depth, func() {})
	testbed.Must(t, err)
	e.memory, e.region = e.register(rdma.RemoteRead | rdma.RemoteWrite)
	config := rdma.QPConfig{Loop: e.loop, Domain: e.domain, CQ: e.cq, SendDepth: depth, ReceiveDepth: depth, Stopped: func(error) { close(e.stopped) }}
	if shared {
		config.SRQ, err = e.domain.NewSRQ(depth)
		testbed.Must(t, err)
		e.loop.Call(func() { config.SRQ.Start(e.loop) })
		e.cleanup = append(e.cleanup, config.SRQ.Close)
	}
	e.qp, err = link.NewQP(config)
	testbed.Must(t, err)
	if e.receiver = e.qp; shared {
		e.receiver = config.SRQ
	}
	e.loop.Call(func() { e.loop.AddPoller(e) })
	t.Cleanup(func() {
		e.loop.Call(func() { e.qp.Disconnect(errors.New("done")) })
		<-e.stopped
		e.qp.Close()
		link.Close()
		for _, f := range e.cleanup {
			f()
		}
		e.loop.Call(func() { e.loop.RemovePoller(e) })
		e.cq.Close()
		e.domain.Close()
		e.loop.Close()
	})
	return e
}

func (e *end) register(access rdma.Access) ([]byte, rdma.Region) {
	memory, err := offheap.Alloc(memorySize)
	testbed.Must(e.t, err)
	region, err := e.domain.Register(memory, access)
	testbed.Must(e.t, err)
	e.cleanup = append(e.cleanup, region.Close, func() { offheap.Free(memory) })
	return memory, region
}

func (e *end) local(from, length int) rdma.Local {
	return rdma.Local{Bytes: e.memory[from:][:length], Key: e.region.LocalKey()}
}

func (e *end) remote(from int) rdma.Remote {
	r := e.region.Remote()
	r.Address += uint64(from)
	return r
}

func (e *end) post(sends ...rdma.Send) {
	e.loop.Call(func() {
		for _, s := range sends {
			e.qp.PostSend(&s)
		}
	})
}

func (e *end) postReceive(id uint64, buffer rdma.Local) {
	e.loop.Call(func() { e.receiver.PostReceive(id, buffer) })
	e.loop.Call(func() {}) // the post has now taken effect
}

func (e *end) expect(id uint64) rdma.Completion {
	e.t.Helper()
	select {
	case c := <-e.completions:
		if c.ID != id || c.Status != rdma.Success || c.QP != e.qp.Number() {
			e.t.Fatalf("got %+v, want a success of request %d", c, id)
		}
		return c
	case <-time.After(testbed.Patience):
		e.t.Fatalf("request %d did not complete", id)
		return rdma.Completion{}
	}
}

func (e *end) expectMessage(id uint64, buffer rdma.Local, want []byte) {
	e.t.Helper()
	c := e.expect(id)
	if c.Message == nil {
		c.Message = buffer.Bytes[:c.Length]
	}
	if !bytes.Equal(c.Message, want) {
		e.t.Fatalf("received %d bytes that are not the %d sent", len(c.Message), len(want))
	}
}

// expectFailure waits for the connection to end, or for a request to fail, which is a consumer's cue to end it.
func (e *end) expectFailure() {
	e.t.Helper()
	for {
		select {
		case <-e.stopped:
			return
		case c := <-e.completions:
			if c.Status != rdma.Success {
				return
			}
		case <-time.After(testbed.Patience):
			e.t.Fatal("the connection survived")
		}
	}
}

// connect returns both ends. The server has an SRQ, and the client answers two READs at once.
func connect(t *testing.T, n network) (client, server *end) {
	link, incoming := n(t)
	client = newEnd(t, link, false)
	request, reply := testbed.Bytes(1, rdma.MaxRequestData), testbed.Bytes(2, rdma.MaxReplyData)
	connected := make(chan error, 1)
	go func() {
		params, err := link.Connect(context.Background(), rdma.Params{PrivateData: request, ReadsIn: 2, ReadsOut: 4})
		if err == nil && !bytes.HasPrefix(params.PrivateData, reply) {
			err = errors.New("the reply's private data was changed")
		}
		connected <- err
	}()
	accepted := <-incoming
	if offer := accepted.Offer(); !bytes.HasPrefix(offer.PrivateData, request) || offer.ReadsIn != 2 || offer.ReadsOut != 4 {
		t.Errorf("the offer arrived as %+v", offer)
	}
	server = newEnd(t, accepted, true)
	server.postReceive(0, server.local(0, slotSize))
	testbed.Must(t, accepted.Accept(t.Context(), rdma.Params{PrivateData: reply, ReadsIn: 16, ReadsOut: 16}))
	testbed.Must(t, <-connected)
	if !client.caps.Software && !client.caps.Immediate {
		time.Sleep(100 * time.Millisecond) // Linux's siw can miss what arrives while it accepts
	}
	client.post(rdma.Send{Inline: []byte("hello")})
	server.expectMessage(0, server.local(0, slotSize), []byte("hello"))
	return client, server
}

var suite = map[string]func(t *testing.T, client, server *end){
	"SendsKeepOrderAndContents": func(_ *testing.T, client, server *end) {
		for i, size := range []int{0, 1, 3, 4, 1021, 70_000, 300_001} {
			data, inline := client.local(0, size), testbed.Bytes(9, i*rdma.MaxInline/6)
			copy(data.Bytes, testbed.Bytes(uint64(i), size))
			buffer := server.local(0, 400_000)
			server.postReceive(uint64(i), buffer)
			client.post(rdma.Send{ID: uint64(i), Signaled: true, Inline: inline, Data: data})
			server.expectMessage(uint64(i), buffer, append(inline, data.Bytes...))
			client.expect(uint64(i))
		}
	},
	"OnlySignaledRequestsComplete": func(_ *testing.T, client, server *end) {
		client.post(rdma.Send{ID: 1, Op: rdma.OpWrite, Data: client.local(0, 8), Remote: server.remote(0)},
			rdma.Send{ID: 2, Op: rdma.OpWrite, Data: client.local(0, 8), Remote: server.remote(0), Signaled: true})
		client.expect(2)
	},
	"WriteLandsBeforeTheNextSend": func(t *testing.T, client, server *end) {
		data := server.local(4096, 500_003)
		copy(data.Bytes, testbed.Bytes(3, len(data.Bytes)))
		client.postReceive(7, client.local(0, slotSize))
		server.post(rdma.Send{Op: rdma.OpWrite, Data: data, Remote: client.remote(5001)}, rdma.Send{Inline: []byte("done")})
		client.expectMessage(7, client.local(0, slotSize), []byte("done"))
		if !bytes.Equal(client.memory[5001:][:len(data.Bytes)], data.Bytes) || client.memory[5000] != 0 || client.memory[5001+len(data.Bytes)] != 0 {
			t.Fatal("the WRITE did not land exactly")
		}
	},
	"ReadsBeyondTheDepthQueue": func(t *testing.T, client, server *end) {
		const size = 65_537
		client.loop.Call(func() { copy(client.memory, testbed.Bytes(4, memorySize)) })
		var reads []rdma.Send
		for i := range 12 {
			reads = append(reads, rdma.Send{ID: uint64(i), Op: rdma.OpRead, Signaled: true, Data: server.local(i*size, size), Remote: client.remote(i * size)})
		}
		server.post(append(reads, rdma.Send{ID: 12, Op: rdma.OpWrite, Signaled: true, Inline: []byte{1}, Remote: client.remote(memorySize - 1)})...)
		for i := range 13 {
			server.expect(uint64(i))
		}
		if !bytes.Equal(server.memory[:12*size], testbed.Bytes(4, 12*size)) {
			t.Fatal("the READs returned other bytes")
		}
	},
	"ImmediateDataIfOffered": func(t *testing.T, client, server *end) {
		if !client.caps.Immediate {
			if client.caps.Software || client.caps.WaitsForReceive {
				t.Fatal("only iWARP cards may lack immediate data")
			}
			return
		}
		for i, size := range []int{0, 100_000} {
			server.postReceive(uint64(i), server.local(0, 0))
			copy(client.memory, testbed.Bytes(5, size))
			client.post(rdma.Send{Op: rdma.OpWriteImmediate, Immediate: 0x01020304, Data: client.local(0, size), Remote: server.remote(64)})
			c := server.expect(uint64(i))
			if !c.HasImmediate || !c.Written || c.Immediate != 0x01020304 || int(c.Length) != size || !bytes.Equal(server.memory[64:][:size], client.memory[:size]) {
				t.Fatalf("got %+v", c)
			}
		}
	},
	"AMessageWaitsForAReceiveIfPromised": func(_ *testing.T, client, server *end) {
		client.post(rdma.Send{Inline: []byte("early")})
		if !server.caps.WaitsForReceive {
			server.expectFailure()
			return
		}
		time.Sleep(20 * time.Millisecond)
		server.postReceive(1, server.local(0, slotSize))
		server.expectMessage(1, server.local(0, slotSize), []byte("early"))
	},
	"ATooLongMessageEndsTheConnection": func(t *testing.T, client, server *end) {
		server.postReceive(1, server.local(2048, 16))
		client.post(rdma.Send{Inline: bytes.Repeat([]byte{1}, 17), Signaled: true})
		server.expectFailure()
		if server.memory[2048+16] != 0 {
			t.Fatal("the message ran past its buffer")
		}
	},
	"AWrongKeyWritesNothing": refused(func(server *end) (rdma.Remote, []byte) {
		remote := server.remote(4096)
		remote.Key ^= 0x1234
		return remote, server.memory[4096:]
	}),
	"AWritePastTheEndWritesNothing": refused(func(server *end) (rdma.Remote, []byte) {
		return server.remote(memorySize - 8), server.memory[4096:]
	}),
	"AWriteWithoutTheRightWritesNothing": refused(func(server *end) (rdma.Remote, []byte) {
		memory, region := server.register(rdma.RemoteRead)
		return region.Remote(), memory
	}),
	"AReadWithoutTheRightFails": func(t *testing.T, client, server *end) {
		secret, region := client.register(rdma.RemoteWrite)
		secret[0] = 1
		server.post(rdma.Send{Op: rdma.OpRead, Signaled: true, Data: server.local(4096, 16), Remote: region.Remote()})
		server.expectFailure()
		if server.memory[4096] != 0 {
			t.Fatal("the READ returned data")
		}
	},
	"ThePeerLearnsOfADisconnect": func(_ *testing.T, client, server *end) {
		client.loop.Call(func() { client.qp.Disconnect(errors.New("leaving")) })
		server.expectFailure()
	},
}

func refused(aim func(server *end) (rdma.Remote, []byte)) func(*testing.T, *end, *end) {
	return func(t *testing.T, client, server *end) {
		remote, memory := aim(server)
		client.post(rdma.Send{Op: rdma.OpWrite, Signaled: true, Inline: bytes.Repeat([]byte{1}, 16), Remote: remote})
		client.expectFailure()
		if bytes.IndexByte(memory, 1) >= 0 {
			t.Fatal("something was written")
		}
	}
}

func TestConformance(t *testing.T) {
	networks := map[string]network{"software": software(iwarp.Dialer{}), "software with CRC": software(iwarp.Dialer{CRC: true})}
	if *card != "" {
		networks = map[string]network{"ibverbs": hardware}
	}
	for provider, n := range networks {
		for name, check := range suite {
			t.Run(provider+"/"+name, func(t *testing.T) {
				client, server := connect(t, n)
				check(t, client, server)
			})
		}
		t.Run(provider+"/ARefusalCarriesItsData", func(t *testing.T) {
			link, incoming := n(t)
			client := newEnd(t, link, false)
			go func() {
				refusing := <-incoming
				refusing.Reject([]byte("sorry"))
				refusing.Close()
			}()
			_, err := link.Connect(t.Context(), rdma.Params{ReadsIn: 1})
			refusal, ok := errors.AsType[*rdma.RejectedError](err)
			if !ok || !bytes.HasPrefix(refusal.PrivateData, []byte("sorry")) {
				t.Fatalf("on %s: %v", client.caps.Name, err)
			}
		})
	}
}
