package rpcclient_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcclient"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/testbed"
)

const (
	longRead = 32 << 10
	guard    = 64
)

// watchedCall has guard bytes behind its In.
type watchedCall struct {
	rpcclient.Call
	memory  []byte
	replies int
}

func (c *watchedCall) Replied(*oncrpc.Reader, error) { c.replies++ }

// newCalls returns a call of each form, with the XIDs from 1 on.
func newCalls() (calls []*watchedCall) {
	for i, form := range []struct{ in, out, maxReply int }{{}, {in: 100}, {in: longRead}, {out: 9001}, {maxReply: 16 << 10}} {
		c := &watchedCall{memory: make([]byte, form.in+guard)}
		if form.in > 0 {
			c.In = c.memory[:form.in]
		}
		c.Out, c.MaxReply, c.Handler, c.SkipToData = make([]byte, form.out), form.maxReply, c, func(r *oncrpc.Reader) bool { return r.Uint32() == 0 }
		(&oncrpc.CallHeader{XID: uint32(i + 1)}).Encode(&c.Message)
		calls = append(calls, c)
	}
	return calls
}

// converse starts the calls, plays the messages as the server, hangs up, and checks what became of the calls.
func converse(t *testing.T, conn *rpcclient.Conn, arrivals <-chan *testbed.Peer, messages [][]byte) []*watchedCall {
	calls := newCalls()
	conn.Vector.Call(func() {
		for _, c := range calls {
			conn.Start(&c.Call)
		}
	})
	server := <-arrivals
	server.Next(t)
	server.Play(messages)
	server.End(engine.ErrFinished)
	(&testbed.Peer{Endpoint: conn.Endpoint}).AwaitEnd(t)
	for i, c := range calls {
		if c.replies > 1 || c.Placed < 0 || c.Placed > len(c.In) || !bytes.Equal(c.memory[len(c.In):], make([]byte, guard)) {
			t.Errorf("call %d had %d replies and %d of %d bytes, or memory behind it changed", i+1, c.replies, c.Placed, len(c.In))
		}
	}
	return calls
}

// reply ends with the length of its data.
func reply(xid uint32, length int) (w oncrpc.Writer) {
	oncrpc.EncodeReply(&w, xid, oncrpc.Success)
	w.Uint32(0, uint32(length))
	return w
}

func mark(bits uint32) []byte { return binary.BigEndian.AppendUint32(nil, bits) }

// withoutMarks returns the fragments' contents.
func withoutMarks(stream []byte) (contents []byte) {
	for len(stream) >= 4 {
		end := min(4+int(binary.BigEndian.Uint32(stream)&^oncrpc.LastFragment), len(stream))
		contents, stream = append(contents, stream[4:end]...), stream[end:]
	}
	return contents
}

// FuzzRecords sends any stream, in any pieces. Filler follows it, so that a short input can be a long reply.
func FuzzRecords(f *testing.F) {
	const last, head = oncrpc.LastFragment, 32
	f.Add(testbed.Script(slices.Concat(mark(last|head), reply(1, 0), mark(last|(head+4)), reply(2, 3), []byte("abc\x00"))), uint16(0))
	f.Add(testbed.Script(mark(7), reply(2, 100)[:7], mark(0), mark(last|(head-7+100)), reply(2, 100)[7:]), uint16(100))
	f.Add(testbed.Script(mark(last|(head+30_004)), reply(3, 30_001)), uint16(30_100))
	f.Add(testbed.Script(mark(last|(head+30_000)), reply(5, 30_000)), uint16(30_000))
	f.Add(testbed.Script(mark(last|head), reply(4, 0), mark(1<<32-1)), uint16(0))
	e := testbed.NewEngine(f)
	route, arrivals := testbed.Listen(f, testbed.NewEngine(f), nil)
	f.Fuzz(func(t *testing.T, script []byte, filler uint16) {
		conn, err := rpcclient.DialTCP(t.Context(), e.Vectors()[0], route, func(error) {})
		testbed.Must(t, err)
		pieces := slices.AppendSeq(testbed.Messages(script), slices.Chunk(testbed.Bytes(1, int(filler)), 16<<10))
		sent := withoutMarks(slices.Concat(pieces...))
		for i, c := range converse(t, conn, arrivals, pieces) {
			if c.Placed > 0 && !bytes.Contains(sent, append(mark(uint32(c.Placed)), c.In[:c.Placed]...)) {
				t.Errorf("call %d has %d bytes that were never sent as an opaque item", i+1, c.Placed)
			}
		}
	})
}

// FuzzRDMAReplies sends any messages.
func FuzzRDMAReplies(f *testing.F) {
	message := func(h oncrpc.RDMAHeader, inline []byte) []byte {
		var w oncrpc.Writer
		h.Credits = 8
		h.Encode(&w)
		return append(w, inline...)
	}
	first := message(oncrpc.RDMAHeader{XID: 1}, reply(1, 0))
	f.Add(testbed.Script(first, message(oncrpc.RDMAHeader{XID: 2}, append(reply(2, 3), "abc\x00"...))))
	f.Add(testbed.Script(first, message(oncrpc.RDMAHeader{XID: 3, Writes: []rdma.Remote{{Length: 1000}}, WriteEnds: []int{1}}, reply(3, 999))))
	f.Add(testbed.Script(first, message(oncrpc.RDMAHeader{XID: 5, Kind: oncrpc.RDMANoMessage, Reply: []rdma.Remote{{Length: 9000}}}, nil)))
	f.Add(testbed.Script(first, message(oncrpc.RDMAHeader{XID: 4, Kind: oncrpc.RDMAError}, nil), first))
	e := testbed.NewEngine(f)
	route, arrivals := testbed.Listen(f, testbed.NewEngine(f), nil)
	f.Fuzz(func(t *testing.T, script []byte) {
		realm := e.NewRealm(rdma.RemoteRead | rdma.RemoteWrite)
		defer realm.Release()
		conn, err := rpcclient.DialRDMA(t.Context(), e.Vectors()[0], route, realm, func(error) {})
		testbed.Must(t, err)
		converse(t, conn, arrivals, testbed.Messages(script))
	})
}
