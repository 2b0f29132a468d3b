package nfsserver_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/testbed"
)

var must = testbed.Must

// site is a served folder.
type site struct {
	testing.TB
	dir    string
	config millrace.Config
	server *millrace.Server
}

// newSite serves a new folder in parent, or on disk if that is empty.
func newSite(tb testing.TB, parent string, volume millrace.Volume) *site {
	dir, err := os.MkdirTemp(parent, "millrace-test-")
	must(tb, err)
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	s := &site{TB: tb, dir: filepath.Join(dir, "share")}
	must(tb, os.Mkdir(s.dir, 0o755))
	volume.Source = s.dir
	s.config = millrace.Config{Volumes: []millrace.Volume{volume}, StateDir: tb.TempDir()}
	s.server = testbed.Serve(tb, s.config)
	return s
}

// onBothPaths runs a test where calls go to workers, and where they finish on the loop.
func onBothPaths(t *testing.T, test func(*testing.T, *site, *host)) {
	for name, parent := range map[string]string{"disk": "", "memory": "/dev/shm"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, parent, millrace.Volume{NoRootSquash: true})
			test(t, s, s.connect())
		})
	}
}

func (s *site) restart() {
	must(s, s.server.Close(s.Context()))
	s.server = testbed.Serve(s, s.config)
}

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

func (s *site) put(name, content string, perm os.FileMode) {
	must(s, os.MkdirAll(filepath.Dir(s.path(name)), 0o755))
	must(s, os.WriteFile(s.path(name), []byte(content), perm))
	must(s, os.Chmod(s.path(name), perm))
}

func (s *site) address(scheme string) string {
	u, err := url.Parse(s.server.URL(scheme, "share"))
	must(s, err)
	return u.Host
}

// host is a plain RPC client that sends whatever it is told to.
type host struct {
	testing.TB
	net.Conn
	oncrpc.CallHeader
	root []byte
}

func (s *site) dial() *host {
	conn, err := net.Dial("tcp", s.address("nfs"))
	must(s, err)
	s.Cleanup(func() { _ = conn.Close() })
	h := &host{TB: s.TB, Conn: conn}
	h.Credential = oncrpc.Credential{User: uint32(os.Geteuid()), Group: uint32(os.Getegid())}
	return h
}

// connect dials and mounts.
func (s *site) connect() *host {
	h := s.dial()
	r, err := h.exchange(h.encode(nfs.MountProgram, nfs.Mount, "/share"))
	if must(s, err); r.Uint32() != 0 {
		s.Fatal("the mount was refused")
	}
	h.root = r.Opaque(nfs.MaxHandle)
	return h
}

// encode makes a call with a new XID.
func (h *host) encode(program, number uint32, args ...any) (w oncrpc.Writer) {
	h.XID++
	h.Procedure = oncrpc.Procedure{Program: program, Version: nfs.Version, Number: number}
	h.Encode(&w)
	for _, arg := range args {
		switch arg := arg.(type) {
		case []byte:
			w.Opaque(arg)
		case string:
			w.String(arg)
		case int:
			w.Uint32(uint32(arg))
		case uint64:
			w.Uint64(arg)
		case nfs.Settings:
			arg.Encode(&w)
		default:
			h.Fatalf("cannot encode %T", arg)
		}
	}
	return w
}

func record(message []byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, oncrpc.LastFragment|uint32(len(message))), message...)
}

func (h *host) exchange(message []byte) (*oncrpc.Reader, error) {
	if _, err := h.Write(record(message)); err != nil {
		return nil, err
	}
	return h.receive()
}

func (h *host) receive() (*oncrpc.Reader, error) {
	must(h, h.SetDeadline(time.Now().Add(testbed.Patience)))
	var mark uint32
	if err := binary.Read(h, binary.BigEndian, &mark); err != nil {
		return nil, err
	}
	r := &oncrpc.Reader{Rest: make([]byte, mark&^oncrpc.LastFragment)}
	if _, err := io.ReadFull(h, r.Rest); err != nil {
		return nil, err
	}
	return r, oncrpc.DecodeReply(r)
}

// expect makes an NFS call, and returns the results after the status, which must be that of want.
func (h *host) expect(want error, number uint32, args ...any) *oncrpc.Reader {
	h.Helper()
	r, err := h.exchange(h.encode(nfs.Program, number, args...))
	must(h, err)
	if got := nfs.Status(r.Uint32()); got != nfs.StatusOf(want) {
		h.Fatalf("procedure %d: got %v, want %v", number, got, want)
	}
	return r
}

func (h *host) lookup(names ...string) []byte {
	h.Helper()
	handle := h.root
	for _, name := range names {
		handle = h.expect(nil, nfs.Lookup, handle, name).Opaque(nfs.MaxHandle)
	}
	return handle
}

func (h *host) expectContent(handle []byte, want string) {
	h.Helper()
	r := h.expect(nil, nfs.Read, handle, uint64(0), 1<<20)
	nfs.SkipOptional(r)
	if count, end, got := r.Uint32(), r.Bool(), r.Opaque(1<<20); int(count) != len(want) || !end || !bytes.Equal(got, []byte(want)) {
		h.Fatalf("read %d bytes, %.40q, end %v; want %.40q", count, got, end, want)
	}
}

func (h *host) write(want error, handle []byte, offset uint64, data string) *oncrpc.Reader {
	h.Helper()
	return h.expect(want, nfs.Write, handle, offset, len(data), nfs.Unstable, data)
}

func mode(bits uint32) nfs.Settings { return nfs.Settings{SetMode: true, Mode: bits} }
