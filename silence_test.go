package millrace_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// The server cannot tell that the first connection was given up, and then gets its write after all.
func TestAWriteThatTheNetworkHeldBackNeverLandsAfterItsRetry(t *testing.T) {
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		server, _ := serveDisk(t, scheme, fileVolume(t, scheme, "disk", "/dev/shm"))
		relay := testbed.NewRelay(t, fileURL(server, scheme, "disk"))
		device, newer := testbed.Open(t, relay.URL+"?io_timeout=400ms"), testbed.Bytes(2, 512)
		mustWrite(t, device, newer, 512) // so that the server has the file open, and would write at once
		relay.Freeze()
		mustWrite(t, device, testbed.Bytes(1, 512), 0)
		mustWrite(t, device, newer, 0)
		testbed.Must(t, device.Close())
		relay.Thaw()
		testbed.AwaitIdle(t, server)
		mustHold(t, testbed.Open(t, fileURL(server, scheme, "disk")), newer, 0)
	})
}

func TestShutdownDoesNotWaitForAPeerThatFellSilentInAWrite(t *testing.T) {
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		server, _ := serveDisk(t, scheme, fileVolume(t, scheme, "disk", ""))
		relay := testbed.NewRelay(t, fileURL(server, scheme, "disk"))
		device := testbed.Open(t, relay.URL)
		relay.FreezeAfter(70_000)
		relay.Refuse(true)
		pending := writeInBackground(device, testbed.Bytes(1, 2<<20), 0)
		testbed.Eventually(t, "the peer is silent", relay.Frozen)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second) // less than any of the server's limits on silence
		defer cancel()
		testbed.Must(t, server.Close(ctx))
		relay.Cut()
		testbed.Must(t, device.Close())
		mustFailWith(t, <-pending, millrace.ErrClosed)
	})
}

// Otherwise the write could land after its retry on the next server.
func TestShutdownWaitsForAWriteThatHasStarted(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		spy := newSpyVolume(1 << 20)
		server, url := serveDisk(t, scheme, millrace.Volume{Backend: spy})
		relay := testbed.NewRelay(t, url)
		device, data := testbed.Open(t, relay.URL), testbed.Bytes(1, 512)
		reached, resume := spy.stallFirst(t, "write")
		writeInBackground(device, data, 0)
		<-reached
		relay.Refuse(true) // the port may soon be another's
		closed := inBackground(func() error { return server.Close(t.Context()) })
		select {
		case err := <-closed:
			t.Fatalf("it returned first, with %v", err)
		case <-time.After(100 * time.Millisecond):
		}
		resume()
		if testbed.Must(t, <-closed); !spy.survivesPowerCut(data) {
			t.Fatal("the write was not finished and flushed")
		}
	})
}

// Our hosts give a path up when a keep-alive has had no answer for 5 s, and send one every 2 s.
func TestKeepAlivesOutlastAStalledBackEnd(t *testing.T) {
	t.Parallel()
	var config millrace.Config
	schemes := diskSchemes(t)
	stuck := &stuckStorage{entered: make(chan struct{}, 64), released: make(chan struct{})}
	release := sync.OnceFunc(func() { close(stuck.released) })
	defer release()
	for i := range schemes {
		name := string(rune('a' + i))
		config.Volumes = append(config.Volumes, millrace.Volume{Name: name, Backend: stuck}, millrace.Volume{Name: name + "2", Source: "mem:1M"})
	}
	r := serveReloadable(t, config)
	var pending []<-chan error
	var before [][]uint64
	for i, scheme := range schemes {
		name := config.Volumes[2*i].Name
		pending = append(pending, writeInBackground(testbed.Open(t, r.URL(scheme, name)), make([]byte, 512), 0))
		<-stuck.entered
		before = append(before, sessionsOf(r.Server, name))
	}
	stalled := time.After(10 * time.Second)
	for i, scheme := range schemes {
		mustHold(t, testbed.Open(t, r.URL(scheme, config.Volumes[2*i+1].Name)), make([]byte, 512), 0)
	}
	testbed.Must(t, r.Add(t.Context(), millrace.Volume{Source: "null:1M"}))
	<-stalled
	release()
	for i, scheme := range schemes {
		testbed.Must(t, <-pending[i])
		if now := sessionsOf(r.Server, config.Volumes[2*i].Name); len(now) == 0 || !slices.Contains(before[i], slices.Max(now)) {
			t.Errorf("%s: the sessions were %v, and are %v", scheme, before[i], now)
		}
	}
}
