package iwarp

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/stream"
)

func FuzzMPA(f *testing.F) {
	f.Add((&mpaFrame{flags: flagEnhanced | 2, ird: 4, ord: 8, privateData: []byte("data")}).encode(RequestKey))
	f.Add((&mpaFrame{flags: flagCRC | 1}).encode(RequestKey))
	f.Fuzz(func(t *testing.T, input []byte) {
		if frame, err := readMPA(bytes.NewReader(input), RequestKey); err == nil && !bytes.HasPrefix(input, frame.encode(RequestKey)) {
			t.Fatalf("%x was read as %+v", input, frame)
		}
	})
}

func frame(s segment, payload []byte) []byte {
	s.payload = len(payload)
	p := make([]byte, s.headerSize(), 64)
	s.encode(p)
	return append(append(p, payload...), make([]byte, s.trailerSize())...)
}

// FuzzFrames feeds a live QP, and checks that nothing lands outside the memory that it exposed.
func FuzzFrames(f *testing.F) {
	const firstKey = 1 << bindingIndexBits
	f.Add(frame(segment{op: opSend, last: true, msn: 1}, []byte("hello")))
	f.Add(frame(segment{op: opWrite, tagged: true, last: true, stag: firstKey, offset: 60}, []byte("edge")))
	f.Add(frame(segment{op: opWrite, tagged: true, last: true, stag: firstKey, offset: 61}, []byte("past")))
	f.Add(frame(segment{op: opReadResponse, tagged: true, last: true, stag: sinkKey}, make([]byte, 64)))
	f.Add(frame(segment{op: opReadRequest, last: true, queue: queueRead, msn: 1}, make([]byte, readRequestSize)))
	f.Add(frame(segment{op: opImmediate, last: true, msn: 1}, make([]byte, immediateSize)))
	loop, err := reactor.New(false)
	listener, listenErr := stream.Listen(f.Context(), netip.MustParseAddrPort("127.0.0.1:0"))
	if err := errors.Join(err, listenErr); err != nil {
		f.Fatal(err)
	}
	f.Cleanup(func() { loop.Close(); _ = listener.Close() })
	f.Fuzz(func(t *testing.T, input []byte) {
		peer, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
		if err != nil {
			t.Fatal(err)
		}
		_ = peer.SetLinger(0)
		defer peer.Close()
		conn, _ := listener.AcceptTCP()
		socket, err := stream.Detach(conn, true)
		if err != nil {
			t.Fatal(err)
		}
		memory, stopped := make([]byte, 7*64), make(chan struct{})
		part := func(i int) []byte { return memory[i*64:][:64] }
		d, _ := device{}.NewDomain()
		q := newQP(rdma.QPConfig{Loop: loop, Domain: d, CQ: &cq{capacity: 16, poll: func() {}}, Stopped: func(error) { close(stopped) }})
		loop.Call(func() {
			q.Bind(part(1), rdma.RemoteWrite)
			q.Bind(part(2), rdma.RemoteRead)
			q.PostReceive(1, rdma.Local{Bytes: part(3)})
			err = q.start(socket, true, false, 1)
			q.PostSend(&rdma.Send{Op: rdma.OpRead, Signaled: true, Data: rdma.Local{Bytes: part(5)}})
		})
		if err != nil {
			t.Fatal(err)
		}
		_, _ = peer.Write(input) // the QP may hang up first
		_ = peer.CloseWrite()
		<-stopped
		for _, guard := range []int{0, 2, 4, 6} {
			if !bytes.Equal(part(guard), make([]byte, 64)) {
				t.Fatalf("part %d was written", guard)
			}
		}
	})
}
