package millrace_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// FuzzGarbledServer flips any bits of what a real server sends, from the handshake to the close. Whatever the
// client makes of that, every call must return, and a read must keep within its slice.
func FuzzGarbledServer(f *testing.F) {
	schemes := append(diskSchemes(f), nfsSchemes...)
	for scheme := range schemes {
		f.Add(uint8(scheme), []byte{})
		f.Add(uint8(scheme), []byte{0, 90, 0x01, 0, 40, 0x80})
		f.Add(uint8(scheme), []byte{2, 0, 0xff})
	}
	f.Fuzz(func(t *testing.T, choice uint8, edits []byte) {
		scheme := schemes[int(choice)%len(schemes)]
		server := testbed.Serve(t, millrace.Config{
			Volumes: []millrace.Volume{fileVolume(t, scheme, "disk", "/dev/shm")}, Logger: slog.New(slog.DiscardHandler),
			Engine: millrace.Engine{Vectors: 1},
		})
		relay := testbed.NewRelay(t, fileURL(server, scheme, "disk"))
		relay.Garble(edits)
		patience := testbed.Patience
		if len(edits) > 0 { // a changed length leaves the client waiting
			patience = 100 * time.Millisecond
		}
		data, memory := testbed.Bytes(1, 512), make([]byte, 3*512)
		outcome := make(chan error, 1)
		go func() { outcome <- writeAndRead(relay.URL, patience, data, memory[512:1024]) }()
		select {
		case err := <-outcome:
			if len(edits) == 0 && (err != nil || !bytes.Equal(memory[512:1024], data)) {
				t.Errorf("%s fails with nothing changed: %v", scheme, err)
			}
		case <-time.After(testbed.Patience):
			t.Fatalf("%s hangs", scheme)
		}
		if clear(memory[512:1024]); !bytes.Equal(memory, make([]byte, len(memory))) {
			t.Errorf("%s read beyond its slice", scheme)
		}
	})
}

func writeAndRead(url string, patience time.Duration, data, into []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	device, err := millrace.Open(ctx, fmt.Sprintf("%s?nr_io_queues=1&io_timeout=%s&reconnect_timeout=%[2]s", url, patience))
	if err != nil {
		return err
	}
	defer device.Close()
	if _, err = device.WriteAt(data, 0); err == nil {
		err = device.Flush(context.Background())
	}
	if err == nil {
		_, err = device.ReadAt(into, 0)
	}
	return err
}
