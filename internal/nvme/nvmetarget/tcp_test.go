package nvmetarget_test

import (
	"context"
	"io"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// A send that meets a reset kills the program on a Linux host that made the request.
func TestAHostMaySendUntilItHangsUpOnAStoppingServer(t *testing.T) {
	server, address := serve(t, millrace.Config{}, millrace.Volume{Source: "mem:1M"})
	h := attach(t, address, 1)
	closed := make(chan error, 1)
	go func() { closed <- server.Close(context.Background()) }()
	_, err := io.Copy(io.Discard, h.io.conn)
	testbed.Must(t, err)
	for range 256 {
		h.io.write(h.io.capsule(blocks(nvme.OpWrite, 0, 8), make([]byte, 4096), 0))
	}
	select {
	case err := <-closed:
		t.Fatalf("the server did not wait for its host, and returned %v", err)
	default:
	}
	testbed.Must(t, h.io.conn.Close())
	testbed.Must(t, <-closed) // although the admin queue never hangs up
}
