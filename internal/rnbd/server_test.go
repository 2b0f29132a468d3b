package rnbd

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/target"
	"github.com/millrace-storage/millrace/volume/memory"
)

const testSize = 1 << 20

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// spy is a driver whose first link a test can send any message on.
type spy struct {
	*driver
	first *link
}

func (s *spy) Connect(ctx context.Context, path *initiator.Path) (initiator.Link, error) {
	l, err := s.driver.Connect(ctx, path)
	if s.first == nil && err == nil {
		s.first = l.(*link)
	}
	return l, err
}

// serveAndOpen serves the volumes a and b, and opens a.
func serveAndOpen(t *testing.T) (*target.Catalog, *link) {
	e, err := engine.New(engine.Config{Vectors: 2})
	must(t, err)
	catalog := target.NewCatalog("test", "")
	for _, name := range []string{"a", "b"} {
		ram, err := memory.New(testSize)
		must(t, err)
		disk, err := catalog.NewDisk(name, ram, target.DiskOptions{BlockSize: 4096})
		must(t, err)
		catalog.Publish(&target.Export{Name: name, Disks: []*target.Disk{disk}})
	}
	t.Cleanup(func() { _ = e.Close(context.Background()) })
	server, err := Serve(e, catalog)
	must(t, err)
	listener, err := e.Listen(netip.MustParseAddrPort("127.0.0.1:0"), engine.Software, engine.Service{Admit: catalog.Admit, RDMA: server.RDMA})
	must(t, err)
	d, err := NewDriver(initiator.Target{Engine: e, Name: "a"})
	must(t, err)
	s := &spy{driver: d.(*driver)}
	session, err := initiator.Open(t.Context(), e, s, initiator.Options{Routes: []engine.Route{{Remote: listener.Address}}})
	must(t, err)
	t.Cleanup(session.Close)
	return catalog, s.first
}

func openOther(t *testing.T, l *link, mode accessMode) uint32 {
	answer := make([]byte, openReplySize)
	must(t, l.Exchange(t.Context(), openRequest{mode: mode, name: "/b"}.encode(), answer))
	reply, ok := decodeOpenReply(answer)
	if !ok || reply.Sectors != testSize>>sectorShift || reply.Mark != [2]byte{} || reply.ID != [8]byte{} {
		t.Fatalf("the open reply is %+v", reply)
	}
	return reply.Device
}

func ioMessage(device uint32, sector uint64, operation, size uint32) []byte {
	var p [ioSize]byte
	ioRequest{device, sector, operation, size}.encode(&p)
	return p[:]
}

func TestBadMessagesGetAnErrorAndTheSessionGoesOn(t *testing.T) {
	_, l := serveAndOpen(t)
	other, block := openOther(t, l, readOnly), make([]byte, 4096)
	for name, c := range map[string]struct {
		message, reply []byte
		want           unix.Errno
	}{
		"an unknown type":       {newMessage(99, 8), nil, unix.EINVAL},
		"no header":             {[]byte{4}, nil, unix.EINVAL},
		"a short I/O":           {newMessage(typeIO, 12), nil, unix.EINVAL},
		"an unknown mode":       {openRequest{mode: 3, name: "b"}.encode(), block, unix.EINVAL},
		"no room for the reply": {openRequest{name: "b"}.encode(), block[:8], unix.EINVAL},
		"a path on the server":  {openRequest{name: "/dev/zero"}.encode(), block, unix.ENOENT},
		"an unknown device":     {ioMessage(other+1, 0, opRead, 4096), block, unix.ENOTCONN},
		"a wrong size":          {ioMessage(l.device, 0, opRead, 8192), block, unix.EINVAL},
		"a write without data":  {ioMessage(l.device, 0, opWrite, 4096), block, unix.EINVAL},
		"part of a block":       {ioMessage(l.device, 1, opRead, 4096), block, unix.EINVAL},
		"past the end":          {ioMessage(l.device, testSize>>sectorShift, opRead, 4096), block, unix.EIO},
		"a sector that wraps":   {ioMessage(l.device, 1<<55, opRead, 4096), block, unix.EIO},
		"secure erase":          {ioMessage(l.device, 0, 4, 4096), nil, unix.EOPNOTSUPP},
		"a change by a reader":  {ioMessage(other, 0, opWriteZeroes, 4096), nil, unix.EROFS},
	} {
		if err := l.Exchange(t.Context(), c.message, c.reply); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
	must(t, l.Exchange(t.Context(), ioMessage(l.device, 0, opRead, 4096), block))
}

func TestADeviceCanEndWithoutItsSession(t *testing.T) {
	catalog, l := serveAndOpen(t)
	block := make([]byte, 4096)
	for _, end := range []func(device uint32){
		func(device uint32) { must(t, l.Exchange(t.Context(), encodeClose(device), nil)) },
		func(uint32) { catalog.Withdraw("b") },
	} {
		other := openOther(t, l, readWrite)
		if again := openOther(t, l, readWrite); again != other {
			t.Fatalf("opening twice gave devices %d and %d", other, again)
		}
		must(t, l.Exchange(t.Context(), ioMessage(other, 0, opRead, 4096), block))
		end(other)
		if err := l.Exchange(t.Context(), ioMessage(other, 0, opRead, 4096), block); !errors.Is(err, unix.ENOTCONN) {
			t.Errorf("a device that has ended gives %v", err)
		}
		must(t, l.Exchange(t.Context(), ioMessage(l.device, 0, opRead, 4096), block))
	}
}
