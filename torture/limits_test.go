package torture

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/stream"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// headroom is how much a capped server may add to its memory. Beyond that it dies.
const headroom = 512 << 20

// capped is a server under a memory cap, with a host that must get through whatever else happens.
type capped struct {
	*child
	t         *testing.T
	bystander *millrace.Device
}

func newCapped(t *testing.T) *capped {
	t.Parallel()
	c := &capped{child: newChild(t, []string{"nvme+tcp", "iscsi", "nfs"}), t: t}
	c.BufferLimit = 4 << 20
	testbed.Must(t, c.start(t))
	c.bystander = testbed.Open(t, c.urls["nvme+tcp"]+"?nr_io_queues=2")
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.process.Process.Pid))
	testbed.Must(t, err)
	var kib uint64
	_, data, _ := strings.Cut(string(status), "VmData:")
	_, err = fmt.Sscan(data, &kib)
	testbed.Must(t, err)
	most := kib<<10 + headroom
	testbed.Must(t, unix.Prlimit(c.process.Process.Pid, unix.RLIMIT_DATA, &unix.Rlimit{Cur: most, Max: most}, nil))
	return c
}

// crowd opens connections that each send an opening.
func (c *capped) crowd(scheme string, count int, opening []byte) (conns []net.Conn) {
	for range count {
		conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", c.Ports[scheme]))
		testbed.Must(c.t, err)
		c.t.Cleanup(func() { _ = conn.Close() })
		_, _ = conn.Write(opening) // the server may hang up first
		conns = append(conns, conn)
	}
	return conns
}

// endedWithin returns how many of the connections the server ends in that time.
func endedWithin(conns []net.Conn, patience time.Duration) int {
	var ended atomic.Int32
	var readers sync.WaitGroup
	for _, conn := range conns {
		_ = conn.SetReadDeadline(time.Now().Add(patience)) // a closed connection fails the read too
		readers.Go(func() {
			if _, err := io.Copy(io.Discard, conn); !errors.Is(err, os.ErrDeadlineExceeded) {
				ended.Add(1)
			}
		})
	}
	readers.Wait()
	return int(ended.Load())
}

func (c *capped) mustServe() {
	c.t.Helper()
	for range 2 { // once on each vector
		_, err := c.bystander.ReadAt(make([]byte, diskSize), 0)
		testbed.Must(c.t, err)
	}
}

var nvmeGreeting = append([]byte{0, 0, 128, 0, 128}, make([]byte, 123)...)

// nullCall is a record that logs an NFS host in, and gets a reply.
func nullCall() []byte {
	var call oncrpc.Writer
	header := oncrpc.CallHeader{Program: nfs.Program, Version: nfs.Version}
	header.Encode(&call)
	return append(recordMark(len(call)), call...)
}

func recordMark(length int) []byte {
	return binary.BigEndian.AppendUint32(nil, oncrpc.LastFragment|uint32(length))
}

func TestFramesPastTheLimitAreRefusedBeforeTheyArrive(t *testing.T) {
	c := newCapped(t)
	for scheme, opening := range map[string][]byte{
		"nvme+tcp": append(bytes.Clone(nvmeGreeting), append([]byte{4, 0, 72, 72, 0xff, 0xff, 0xff, 0x7f}, make([]byte, 64)...)...),
		"iscsi":    append([]byte{0x43, 0x87, 0, 0, 0, 0xff, 0xff, 0xff}, make([]byte, 40)...),
		"nfs":      append(nullCall(), recordMark(1<<31-1)...),
	} {
		const count = 100
		// Sooner than the time for a login runs out, which would end them too.
		if ended := endedWithin(c.crowd(scheme, count, opening), engine.HandshakeTimeout/2); ended != count {
			t.Errorf("%s refused %d of %d", scheme, ended, count)
		}
	}
	c.mustServe()
}

func TestPeersThatNeverLogInAreLimitedInNumberAndTime(t *testing.T) {
	c := newCapped(t)
	const limit, excess = 4096, 50
	greeted := c.crowd("nvme+tcp", excess, nvmeGreeting)
	for _, conn := range greeted {
		_, err := io.ReadFull(conn, make([]byte, len(nvmeGreeting)))
		testbed.Must(t, err)
	}
	start := time.Now()
	silent := c.crowd("nvme+tcp", amount(excess, limit+excess), nil)
	if *long {
		if ended := endedWithin(silent, engine.HandshakeTimeout*3/4-time.Since(start)); ended != excess {
			t.Errorf("%d were refused at once, not the %d past the limit", ended, excess)
		}
	}
	c.mustServe()
	all := slices.Concat(silent, greeted)
	if ended := endedWithin(all, engine.HandshakeTimeout+testbed.Patience); ended != len(all) {
		t.Errorf("%d of %d were ended", ended, len(all))
	}
	_ = testbed.Open(t, c.urls["nvme+tcp"])
}

func TestPeersThatSitOnAllBuffersAreEvicted(t *testing.T) {
	c := newCapped(t)
	const size = 512 << 10
	hoarders := c.crowd("nfs", 2*c.BufferLimit/size, append(nullCall(), recordMark(size)...))
	testbed.Eventually(t, "a hoarder is evicted", func() bool {
		c.mustServe()
		return endedWithin(hoarders, 10*time.Millisecond) > 0
	})
}

func TestAPeerThatReadsNoRepliesIsNotReadEither(t *testing.T) {
	c := newCapped(t)
	conn, calls := c.crowd("nfs", 1, nil)[0], bytes.Repeat(nullCall(), 1<<14)
	// A write that is cut short would shift the records, so the rest of it is kept.
	rest := calls
	send := func(patience time.Duration) error {
		_ = conn.SetWriteDeadline(time.Now().Add(patience)) // a closed connection fails the write too
		for sent := 0; sent < headroom; rest = calls {
			n, err := conn.Write(rest)
			if sent, rest = sent+n, rest[n:]; err != nil {
				return err
			}
		}
		return nil
	}
	if err := send(5 * time.Second); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the server did not stop reading: %v", err)
	}
	c.mustServe()
	if *long {
		if err := send(3*stream.StallTimeout + testbed.Patience); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("the server did not hang up: %v", err)
		}
	}
}
