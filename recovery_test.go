package millrace_test

import (
	"errors"
	"net/url"
	"os"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
)

func TestIOSurvivesACutAtAnyByte(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		relay := testbed.NewRelay(t, url)
		device := testbed.Open(t, relay.URL)
		for i, cut := range []int64{0, 1, 19, 70, 101, 4000, 40_000, 100_150, 150_000} {
			data := testbed.Bytes(uint64(i), 100_352)
			relay.CutAfter(cut)
			mustWrite(t, device, data, 0)
			mustHold(t, device, data, 0)
		}
	})
}

func TestAnOldWriteNeverLandsAfterItsRetry(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		spy := newSpyVolume(1 << 20)
		server, url := serveDisk(t, scheme, millrace.Volume{Backend: spy})
		relay := testbed.NewRelay(t, url)
		device, first, second := testbed.Open(t, relay.URL), testbed.Bytes(1, 4096), testbed.Bytes(2, 4096)
		reached, resume := spy.stallFirst(t, "write")
		both := inBackground(func() error {
			return errors.Join(<-writeInBackground(device, first, 0), <-writeInBackground(device, second, 0))
		})
		<-reached
		relay.Cut()
		time.Sleep(100 * time.Millisecond) // room for the retry and the second write to overtake, if they could
		resume()
		testbed.Must(t, <-both)
		testbed.Must(t, errors.Join(device.Close(), server.Remove(t.Context(), "disk")))
		if !spy.survivesPowerCut(second) {
			t.Fatal("the first write landed last")
		}
	})
}

func TestAStalledBackEndHoldsUpNoOther(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		spy := newSpyVolume(1 << 20)
		server := testbed.Serve(t, millrace.Config{
			Volumes: []millrace.Volume{{Name: "slow", Backend: spy}, {Name: "fast", Backend: newSpyVolume(1 << 20)}}, Engine: millrace.Engine{Vectors: 1},
		})
		slow := testbed.Open(t, server.URL(scheme, "slow"))
		reached, resume := spy.stallFirst(t, "write")
		pending := writeInBackground(slow, make([]byte, 512), 0)
		<-reached
		fast, data := testbed.Open(t, server.URL(scheme, "fast")), testbed.Bytes(1, 8192)
		mustWrite(t, fast, data, 0)
		mustHold(t, fast, data, 0)
		resume()
		testbed.Must(t, <-pending)
	})
}

func portOf(t *testing.T, address string) int {
	u, err := url.Parse(address)
	testbed.Must(t, err)
	port, err := strconv.Atoi(u.Port())
	testbed.Must(t, err)
	return port
}

func TestARestartIsAPauseAndKeepsTheIdentity(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		volumes := []millrace.Volume{{Name: "disk", Source: testbed.SparseFile(t, "", 1<<20)}, {Source: "mem:1M"}}
		config := millrace.Config{Volumes: volumes, Ports: testbed.FreePorts()}
		server := testbed.Serve(t, config)
		url := server.URL(scheme, "disk")
		device, inMemory, data := testbed.Open(t, url), testbed.Open(t, server.URL(scheme, "mem")), testbed.Bytes(1, 4096)
		testbed.Must(t, server.Close(t.Context()))
		pending := writeInBackground(device, data, 0)

		config.Volumes = []millrace.Volume{volumes[1], volumes[0]}
		config.Ports[scheme] = portOf(t, url)
		testbed.Serve(t, config)
		testbed.Must(t, <-pending)
		mustHold(t, device, data, 0)
		if again := testbed.Open(t, asSecondHost(url)).Info(); again.ID != device.Info().ID || again.Serial != device.Info().Serial {
			t.Fatalf("from %+v to %+v", device.Info(), again)
		}
		if inMemory.Info().ID != "" { // it came back empty, and must not pass for the old one
			mustFailWith(t, inMemory.Flush(t.Context()), millrace.ErrDisconnected)
		}
	})
}

func TestPollingWithNoPathIsDefinedAndReconnectingIsBounded(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		relay := testbed.NewRelay(t, url)
		device := testbed.Open(t, relay.URL+"?nr_poll_queues=1&reconnect_timeout=300ms")
		queue, err := device.PollQueue(0)
		testbed.Must(t, err)
		relay.SetDown(true)
		request, done := &millrace.Request{Op: millrace.Read, Data: make([]byte, 512)}, make([]*millrace.Request, 1)
		queue.Submit(request)
		testbed.Eventually(t, "the request fails", func() bool { return queue.Poll(done) == 1 })
		mustFailWith(t, request.Err, millrace.ErrDisconnected)
		if queue.Poll(done) != 0 || queue.Outstanding() != 0 {
			t.Fatal("a request came back twice")
		}
	})
}

func TestAPathAddedLaterHasItsPollQueuesAndPolledRequestsStayOnThem(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		first, second := testbed.NewRelay(t, url), testbed.NewRelay(t, url)
		var client millrace.Client
		device, err := client.Open(t.Context(), first.URL+"?nr_poll_queues=1")
		testbed.Must(t, err)
		defer device.Close()
		testbed.Must(t, device.AddPath(t.Context(), second.Address))
		testbed.Must(t, device.RemovePath(t.Context(), first.Address))
		shared := func() (sum uint64) {
			for _, v := range client.Vectors() {
				sum += v.Completions
			}
			return sum
		}
		before, data := shared(), testbed.Bytes(1, 4096)
		for range 200 {
			mustWrite(t, device.HighPriority(), data, 0)
		}
		if grown := shared() - before; grown >= 100 { // a few keep-alives may pass
			t.Fatalf("%d completions of polled requests came through the shared CQs", grown)
		}
	})
}

func TestTheLargestTransfersAtFullDepthWaitForATinyPool(t *testing.T) {
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		v := millrace.Volume{Name: "disk", Backend: newSpyVolume(8 << 20)}
		if isNFS(scheme) {
			v = fileVolume(t, scheme, "disk", "")
		}
		server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{v}, Engine: millrace.Engine{BufferLimit: 1}})
		device := testbed.Open(t, fileURL(server, scheme, "disk"))
		queue, err := device.Queue(0)
		testbed.Must(t, err)
		limit := device.Info().MaxTransfer
		data := testbed.Bytes(1, limit+512)
		for i := range 48 {
			queue.Submit(&millrace.Request{Op: millrace.Write, Offset: int64(i % 8 * limit), Data: data[:limit]})
			queue.Submit(&millrace.Request{Op: millrace.Read, Data: make([]byte, 512<<(i%8))})
		}
		queue.Submit(&millrace.Request{Op: millrace.Write, Data: data, Tag: 1})
		for done := make([]*millrace.Request, 16); queue.Outstanding() > 0; {
			n, err := queue.Wait(t.Context(), done)
			testbed.Must(t, err)
			for _, r := range done[:n] {
				mustFailWith(t, r.Err, []error{nil, millrace.ErrInvalid}[r.Tag])
			}
		}
		mustHold(t, device, data[:limit], int64(7*limit))
	})
}

func openDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	testbed.Must(t, err)
	return len(entries)
}

func TestAPeerThatVanishesInAWriteLeavesNothingBehind(t *testing.T) {
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		server, _ := serveDisk(t, scheme, fileVolume(t, scheme, "disk", "/dev/shm"))
		relay := testbed.NewRelay(t, fileURL(server, scheme, "disk"))
		goroutines, descriptors := runtime.NumGoroutine(), openDescriptors(t)
		device := testbed.Open(t, relay.URL)
		relay.CutAfter(70_000)
		pending := writeInBackground(device, testbed.Bytes(1, 2<<20), 0)
		testbed.Eventually(t, "the cut has come", func() bool { return len(pending) > 0 || !device.Paths()[0].Connected })
		relay.SetDown(true)
		testbed.Must(t, device.Close())
		if err := <-pending; err != nil {
			mustFailWith(t, err, millrace.ErrClosed)
		}
		testbed.Eventually(t, "buffers, descriptors and goroutines are back", func() bool {
			held := 0
			for _, v := range server.Vectors() {
				held += v.Connections + v.BufferBytes + v.CQReserved
			}
			return held == 0 && runtime.NumGoroutine() <= goroutines && openDescriptors(t) <= descriptors
		})
	})
}

func TestAGatewayThatIsCutOffTurnsHostsAway(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		spy := newSpyVolume(1 << 20)
		_, url := serveDisk(t, scheme, millrace.Volume{Backend: spy})
		device := testbed.Open(t, url+"?reconnect_timeout=200ms")
		var attempts atomic.Int32
		spy.intercept(func(call string) error {
			if call != "write" {
				return nil
			}
			attempts.Add(1)
			return volume.ErrCutOff
		})
		_, err := device.WriteAt(make([]byte, 4096), 0)
		mustFailWith(t, err, millrace.ErrDisconnected)
		if attempts.Load() != 1 {
			t.Errorf("the host came back, and the volume saw %d attempts", attempts.Load())
		}
	})
}
