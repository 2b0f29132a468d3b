package nfsserver_test

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// seedCalls serves a file that may only be read, so that no input can fill the disk, and returns calls about it.
// Each fuzzing process has handles of its own, so the calls have stand-ins.
func seedCalls(f *testing.F) (s *site, standIns []string, read, write, list []byte) {
	s = newSite(f, "", millrace.Volume{ReadOnly: true})
	s.put("file", string(testbed.Bytes(1, 9001)), 0o644)
	h := s.connect()
	file, root := strings.Repeat("F", len(h.root)), strings.Repeat("R", len(h.root))
	standIns = []string{file, string(h.lookup("file")), root, string(h.root)}
	must(f, h.Close())
	return s, standIns, h.encode(nfs.Program, nfs.Read, file, uint64(0), 9001), h.encode(nfs.Program, nfs.Write, file, uint64(0), 100, nfs.Unstable, 100),
		h.encode(nfs.Program, nfs.ReadDirPlus, root, uint64(0), uint64(0), 4096, 4096)
}

// FuzzRecords sends any stream. The server must hang up after its end, and keep nothing.
func FuzzRecords(f *testing.F) {
	s, standIns, read, write, list := seedCalls(f)
	var claim oncrpc.Writer
	(&oncrpc.CallHeader{Procedure: nfs.Claim}).Encode(&claim)
	f.Add(slices.Concat(record(read), record(list), record(append(claim, make([]byte, 16)...))), uint16(0))
	f.Add(slices.Concat([]byte{0, 0, 0, 7}, read[:7], []byte{0, 0, 0, 0}, record(read[7:])), uint16(0))
	f.Add(record(append(write, make([]byte, 30_000)...))[:4+len(write)], uint16(30_000))
	address := s.address("nfs")
	f.Fuzz(func(t *testing.T, stream []byte, filler uint16) {
		conn, err := net.Dial("tcp", address)
		must(t, err)
		defer conn.Close()
		must(t, conn.SetDeadline(time.Now().Add(testbed.Patience)))
		stream = []byte(strings.NewReplacer(standIns...).Replace(string(stream)))
		_, _ = conn.Write(slices.Concat(stream, make([]byte, filler))) // the server may hang up first
		_ = conn.(*net.TCPConn).CloseWrite()
		if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the connection goes on")
		}
		testbed.AwaitIdle(t, s.server)
	})
}

// FuzzChunks connects with any private data, and sends any RPC-over-RDMA messages.
func FuzzChunks(f *testing.F) {
	s, standIns, read, write, list := seedCalls(f)
	whole, small := []rdma.Remote{testbed.Memory}, []rdma.Remote{testbed.Memory, testbed.Memory}
	small[0].Length, small[1].Length = 40, 60
	for _, header := range []oncrpc.RDMAHeader{
		{}, {Writes: whole, WriteEnds: []int{1}}, {Reply: slices.Concat(small, whole)}, {Reads: at(len(write), small)},
		{Kind: oncrpc.RDMANoMessage, Reads: at(0, small)},
	} {
		var w oncrpc.Writer
		header.Encode(&w)
		f.Add(oncrpc.Terms{Send: 1024, Receive: 1024}.Marshal(), testbed.Script(slices.Concat(w, read), slices.Concat(w, write), slices.Concat(w, list)))
	}
	testbed.FuzzRDMATarget(f, s.server, s.server.URL("nfs+rdma", "share"), standIns...)
}
