package nvmehost_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// FuzzServerReplies answers our host with any bytes, one PDU for each of the host's. It must give up cleanly.
func FuzzServerReplies(f *testing.F) {
	hello := append([]byte{1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}, make([]byte, 113)...)
	completion := append([]byte{5, 0, 24, 0, 24, 0, 0, 0, 1}, make([]byte, 15)...)
	data := append([]byte{7, 12, 24, 24, 28, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4}, make([]byte, 11)...)
	f.Add(append(hello, append(bytes.Repeat(completion, 4), data...)...))
	f.Add(append(hello, 9, 0, 24, 0, 24, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(f, err)
	f.Cleanup(func() { _ = listener.Close() })
	f.Fuzz(func(t *testing.T, replies []byte) {
		go func() {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			defer conn.Close()
			for request := make([]byte, 4096); len(replies) >= 8 && err == nil; {
				size := min(max(int(replies[4])|int(replies[5])<<8, 8), len(replies))
				_ = conn.SetDeadline(time.Now().Add(20 * time.Millisecond)) // the host may be waiting for more
				_, _ = io.ReadAtLeast(conn, request, 1)
				_ = conn.SetDeadline(time.Time{})
				_, err = conn.Write(replies[:size])
				replies = replies[size:]
			}
		}()
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		defer cancel()
		if _, _ = millrace.List(ctx, "nvme+tcp://"+listener.Addr().String()); ctx.Err() != nil {
			t.Fatal("the host hung")
		}
	})
}
