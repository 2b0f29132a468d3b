package nfsserver_test

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// rdmaHost sends transport headers of the test's own making.
type rdmaHost struct {
	*testing.T
	conn    *engine.Conn
	replies chan []byte
}

func (h *rdmaHost) Received(m engine.Message) { h.replies <- bytes.Clone(m.Data) }
func (h *rdmaHost) Closed(error)              { close(h.replies) }

// dialRDMA sends no private data, so replies are limited to 1 KiB.
func dialRDMA(t *testing.T, s *site) *rdmaHost {
	e, err := engine.New(engine.Config{Vectors: 1})
	must(t, err)
	t.Cleanup(func() { _ = e.Close(context.Background()) })
	h := &rdmaHost{T: t, replies: make(chan []byte, 1)}
	h.conn, _, err = e.Vectors()[0].Dial(t.Context(), engine.Route{Remote: netip.MustParseAddrPort(s.address("nfs+rdma"))}, engine.Options{
		ReadsIn: 2, SendDepth: 8, ReceiveDepth: 8, ReceiveSize: 1024,
		Attach: func(*engine.Conn) engine.Handler { return h },
	})
	must(t, err)
	return h
}

// expose returns memory as a chunk of segments of a size.
func (h *rdmaHost) expose(memory []byte, size int) (chunk []rdma.Remote) {
	h.conn.Vector.Call(func() {
		for part := range slices.Chunk(memory, size) {
			var lease engine.Lease
			h.conn.Lease(&lease, part, rdma.RemoteRead|rdma.RemoteWrite, nil)
			chunk = append(chunk, lease.Remote)
		}
	})
	return chunk
}

func at(position int, chunk []rdma.Remote) (reads []oncrpc.ReadSegment) {
	for _, segment := range chunk {
		reads = append(reads, oncrpc.ReadSegment{Position: uint32(position), Remote: segment})
	}
	return reads
}

func (h *rdmaHost) exchange(header oncrpc.RDMAHeader, inline []byte) (reply oncrpc.RDMAHeader, rest *oncrpc.Reader) {
	var w oncrpc.Writer
	header.Encode(&w)
	return h.exchangeBytes(append(w, inline...))
}

func (h *rdmaHost) exchangeBytes(message []byte) (reply oncrpc.RDMAHeader, rest *oncrpc.Reader) {
	h.Helper()
	h.conn.Vector.Call(func() { h.conn.Send(nil, rdma.Local{Bytes: message}, nil) })
	rest = &oncrpc.Reader{Rest: <-h.replies}
	if length := len(rest.Rest); length == 0 || length > 1024 {
		h.Fatalf("a reply of %d bytes", length)
	}
	reply.Decode(rest)
	return reply, rest
}

func (h *rdmaHost) succeeded(r *oncrpc.Reader) {
	h.Helper()
	if must(h, oncrpc.DecodeReply(r)); r.Uint32() != 0 {
		h.Fatal("the call failed")
	}
}

func TestChunks(t *testing.T) {
	s := newSite(t, "/dev/shm", millrace.Volume{NoRootSquash: true})
	tcp, h, data := s.connect(), dialRDMA(t, s), testbed.Bytes(2, 9001)
	for _, segment := range []int{1 << 20, 2999, 401} {
		name := fmt.Sprint("file", segment)
		s.put(name, "", 0o644)
		file := tcp.lookup(name)
		write := tcp.encode(nfs.Program, nfs.Write, file, uint64(0), len(data), nfs.Unstable, len(data))
		for _, header := range []oncrpc.RDMAHeader{
			{Reads: at(len(write), h.expose(data, segment))},
			{Kind: oncrpc.RDMANoMessage, Reads: at(0, h.expose(slices.Concat(write, data, []byte{0, 0, 0}), segment))},
			{Kind: oncrpc.RDMANoMessage, Reads: append(at(0, h.expose(write, 50)), at(len(write), h.expose(data, segment))...)},
		} {
			s.put(name, "", 0o644)
			_, r := h.exchange(header, write)
			h.succeeded(r)
			tcp.expectContent(file, string(data))
		}

		// The chunks are larger than needed, and only what is used of them is reported.
		read, memory := tcp.encode(nfs.Program, nfs.Read, file, uint64(0), 10_000), make([]byte, 10_500)
		chunk := h.expose(memory, segment)
		reply, r := h.exchange(oncrpc.RDMAHeader{Writes: chunk, WriteEnds: []int{len(chunk)}, Reply: chunk[:1]}, read)
		if h.succeeded(r); len(reply.Writes) != len(chunk) || oncrpc.ChunkLength(reply.Writes) != 9001 || len(reply.Reply) > 0 ||
			len(r.Rest) != 100 || !bytes.Equal(memory[:9001], data) {
			t.Errorf("a Write chunk in segments of %d: %+v", segment, reply)
		}
		reply, _ = h.exchange(oncrpc.RDMAHeader{Reply: chunk}, read)
		r = &oncrpc.Reader{Rest: memory[:oncrpc.ChunkLength(reply.Reply)]}
		if h.succeeded(r); reply.Kind != oncrpc.RDMANoMessage || !bytes.Equal(r.Rest[100:], append(slices.Clip(data), 0, 0, 0)) {
			t.Errorf("a Reply chunk in segments of %d: %+v", segment, reply)
		}

		// A repeated call gets the cached reply, with its own chunks.
		remove := tcp.encode(nfs.Program, nfs.Remove, tcp.root, name)
		for _, header := range []oncrpc.RDMAHeader{{}, {Writes: chunk, WriteEnds: []int{len(chunk)}}} {
			reply, r = h.exchange(header, remove)
			if h.succeeded(r); len(reply.Writes) != len(header.Writes) || oncrpc.ChunkLength(reply.Writes) != 0 {
				t.Errorf("unused chunks: %+v", reply)
			}
		}
	}
}

func TestBadChunksGetAnError(t *testing.T) {
	s := newSite(t, "", millrace.Volume{NoRootSquash: true})
	content := string(testbed.Bytes(3, 5000))
	s.put("file", content, 0o644)
	tcp, h := s.connect(), dialRDMA(t, s)
	file, small := tcp.lookup("file"), h.expose(make([]byte, 100), 100)
	read := tcp.encode(nfs.Program, nfs.Read, file, uint64(0), 5000)
	for name, header := range map[string]oncrpc.RDMAHeader{
		"no room for the reply":    {},
		"a short Write chunk":      {Writes: small, WriteEnds: []int{1}},
		"a short Reply chunk":      {Reply: small},
		"an unaligned position":    {Reads: at(42, small)},
		"a position past the end":  {Reads: at(4000, small)},
		"positions that go back":   {Reads: append(at(80, small), at(40, small)...)},
		"a chunk of 4 GiB":         {Reads: at(80, []rdma.Remote{{Length: 1<<32 - 1}})},
		"too many segments":        {Reply: slices.Repeat(small, oncrpc.MaxSegments+1)},
		"no message and no chunks": {Kind: oncrpc.RDMANoMessage},
		"an unknown kind":          {Kind: 9},
	} {
		header.XID = 77
		if reply, r := h.exchange(header, read); reply.XID != 77 || reply.Kind != oncrpc.RDMAError || r.Uint32() != oncrpc.ErrorChunk {
			t.Errorf("%s: %+v", name, reply)
		}
	}
	var w oncrpc.Writer
	w.Uint32(78, 2, 1, 0)
	if reply, r := h.exchangeBytes(w); reply.Kind != oncrpc.RDMAError || r.Uint32() != oncrpc.ErrorVersion || r.Uint32() != 1 || r.Uint32() != 1 {
		t.Errorf("version 2: %+v", reply)
	}
	tcp.expectContent(file, content)
}
