package millrace_test

import (
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestPastTheConnectionLimitComesARefusalAndOthersGoOn(t *testing.T) {
	const limit = 8
	onEveryScheme(t, func(t *testing.T, scheme string) {
		server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:1M"}}, Engine: millrace.Engine{MaxConnections: limit}})
		address := server.URL(scheme, "mem") + "?nr_io_queues="
		first := testbed.Open(t, address+"1")
		if device, err := millrace.Open(t.Context(), address+"9"); err == nil {
			_ = device.Close()
			t.Fatal("it was admitted")
		}
		mustHold(t, first, make([]byte, 512), 0)
	})
}

func TestGarbageEndsOnlyItsOwnConnection(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, address := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		bystander := testbed.Open(t, address)
		u, err := url.Parse(address)
		testbed.Must(t, err)
		for i, opening := range []string{"GET / HTTP/1.1\r\n\r\n", "MPA ID Req Frame\xff\xff\xff\xff", "MPA ID Req Frame\x10\x02\x00\x04"} {
			conn, err := net.Dial("tcp", u.Host)
			testbed.Must(t, err)
			testbed.Must(t, conn.SetDeadline(time.Now().Add(testbed.Patience)))
			_, _ = conn.Write(append([]byte(opening), testbed.Bytes(uint64(i), 4096)...)) // the server may hang up first
			_, err = io.Copy(io.Discard, conn)
			if _ = conn.Close(); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatalf("%q was not refused", opening)
			}
		}
		mustHold(t, bystander, make([]byte, 1<<20), 0)
	})
}
