package millrace_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/load"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func serveRNBD(t *testing.T, v millrace.Volume) (*millrace.Server, string) {
	if v.Name = "disk"; v.Backend == nil {
		v.Source = "mem:16M"
	}
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{v}, Protocols: []string{"rnbd"}})
	return server, server.URL("rnbd", "disk")
}

func expectRNBDRefusal(t *testing.T, url, reason string) {
	t.Helper()
	device, err := millrace.Open(t.Context(), url)
	if err == nil {
		_ = device.Close()
	}
	if err == nil || !strings.Contains(err.Error(), reason) {
		t.Errorf("%s gives %v, want %q", url, err, reason)
	}
}

func TestRNBDWriters(t *testing.T) {
	_, url := serveRNBD(t, millrace.Volume{})
	first := testbed.Open(t, url)
	expectRNBDRefusal(t, url, "already has a writer")
	if _, err := testbed.Open(t, url+"?access_mode=ro").WriteAt(make([]byte, 512), 0); !errors.Is(err, millrace.ErrReadOnly) {
		t.Errorf("a reader's write gives %v", err)
	}
	second := testbed.Open(t, url+"?access_mode=migration")
	expectRNBDRefusal(t, url+"?access_mode=migration", "already has a writer")
	testbed.Must(t, first.Close())
	expectRNBDRefusal(t, url, "already has a writer")
	testbed.Must(t, second.Close())
	testbed.Open(t, url)
}

func TestRNBDOptions(t *testing.T) {
	_, url := serveRNBD(t, millrace.Volume{ReadOnly: true})
	info := testbed.Open(t, url+"?nr_poll_queues=-1&sessname=polled").Info()
	if cores := runtime.NumCPU(); !info.ReadOnly || info.Queues != cores || info.PollQueues != cores {
		t.Errorf("got %+v", info)
	}
	for options, reason := range map[string]string{
		"sessname=polled": "session to itself", "sessname=a.b": "cannot name a session", "access_mode=rw": "read-only", "access_mode=w": "ro, rw or migration",
		"nr_poll_queues=-2": "poll queues", fmt.Sprint("nr_poll_queues=", runtime.NumCPU()+1): "poll queues",
	} {
		expectRNBDRefusal(t, url+"?"+options, reason)
	}
}

func TestRNBDRefusesAPathToAnotherServer(t *testing.T) {
	_, url := serveRNBD(t, millrace.Volume{})
	_, other := serveRNBD(t, millrace.Volume{})
	err := testbed.Open(t, url).AddPath(t.Context(), testbed.NewRelay(t, other).Address)
	if err == nil || !strings.Contains(err.Error(), "another server") {
		t.Error(err)
	}
}

func TestRNBDPollQueuesFollowThePaths(t *testing.T) {
	_, url := serveRNBD(t, millrace.Volume{})
	first, later := testbed.NewRelay(t, url), testbed.NewRelay(t, url)
	device := testbed.Open(t, first.URL+"?nr_poll_queues=1")
	testbed.Must(t, device.AddPath(t.Context(), later.Address))
	testbed.Must(t, device.RemovePath(t.Context(), first.Address))
	data := testbed.Bytes(1, 4096)
	_, err := device.HighPriority().WriteAt(data, 0)
	testbed.Must(t, err)

	later.SetDown(true)
	testbed.Eventually(t, "no path is connected", func() bool { return !device.Paths()[0].Connected })
	queue, err := device.PollQueue(0)
	testbed.Must(t, err)
	read, done := &millrace.Request{Data: make([]byte, 4096)}, make([]*millrace.Request, 1)
	if queue.Submit(read); queue.Poll(done) != 0 {
		t.Fatalf("without a path, a read ended with %v", read.Err)
	}
	later.SetDown(false)
	testbed.Eventually(t, "the read is reaped", func() bool { return queue.Poll(done) == 1 })
	if read.Err != nil || !bytes.Equal(read.Data, data) {
		t.Errorf("the read gave other data, or %v", read.Err)
	}
}

// Together the queues want more chunks than the session has.
func TestRNBDEitherPathIsCutUnderVerifiedWrites(t *testing.T) {
	for _, policy := range []string{"round-robin", "min-inflight", "min-latency"} {
		_, url := serveRNBD(t, millrace.Volume{})
		relays := []*testbed.Relay{testbed.NewRelay(t, url), testbed.NewRelay(t, url)}
		device := testbed.Open(t, relays[0].URL+"?nr_io_queues=2&mp_policy="+policy+"&path="+relays[1].Address)
		queues := make([]*millrace.Queue, 2)
		for i := range queues {
			var err error
			queues[i], err = device.Queue(i)
			testbed.Must(t, err)
		}
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() {
			job := load.Job{Pattern: "randrw", BlockSize: 4096, Depth: 200, Time: testbed.Patience, Verify: true}
			if result, err := load.Run(ctx, device.Info(), queues, job); err != nil || result.Errors > 0 || result.Requests == 0 {
				t.Errorf("%s: %+v, %v", policy, result, err)
			}
		})
		for cut := range 4 {
			i := cut % 2
			_, err := device.ReadAt(make([]byte, 4<<20), 0) // lets the job get going
			testbed.Must(t, err)
			relays[i].SetDown(true)
			testbed.Eventually(t, "the path is lost", func() bool { return !device.Paths()[i].Connected })
			_, err = device.ReadAt(make([]byte, 4<<20), 0)
			testbed.Must(t, err)
			relays[i].SetDown(false)
			testbed.Eventually(t, "the path is back", func() bool { return device.Paths()[i].Connected })
		}
		stop()
		running.Wait()
	}
}

// heldVolume stops its first write until it is released, and counts flushes.
type heldVolume struct {
	entered, release chan struct{}
	once             sync.Once
	mu               sync.Mutex
	data             [1 << 20]byte
	flushes          int
	written          [][]byte // at offset 0
}

func (v *heldVolume) Size() int64 { return int64(len(v.data)) }

func (v *heldVolume) Flush() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.flushes++
	return nil
}

func (v *heldVolume) ReadAt(p []byte, offset int64) (int, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return copy(p, v.data[offset:]), nil
}

func (v *heldVolume) WriteAt(p []byte, offset int64) (int, error) {
	hold := false
	if v.once.Do(func() { hold = true }); hold {
		close(v.entered)
		<-v.release
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if offset == 0 {
		v.written = append(v.written, bytes.Clone(p))
	}
	return copy(v.data[offset:], p), nil
}

func TestRNBDAFirstAttemptKeepsItsDataAndItsPlace(t *testing.T) {
	backend := &heldVolume{entered: make(chan struct{}), release: make(chan struct{})}
	_, url := serveRNBD(t, millrace.Volume{Backend: backend})
	failing := testbed.NewRelay(t, url)
	device := testbed.Open(t, failing.URL)
	queue, err := device.Queue(0)
	testbed.Must(t, err)
	write, done := &millrace.Request{Op: millrace.Write, FUA: true, Data: testbed.Bytes(1, 4096)}, make([]*millrace.Request, 1)
	queue.Submit(write)
	queue.Poll(done)
	<-backend.entered
	testbed.Must(t, device.AddPath(t.Context(), testbed.NewRelay(t, url).Address))
	failing.SetDown(true)
	for i := range 50 { // these reuse the chunk
		_, err := device.WriteAt(testbed.Bytes(2, 4096), int64(1+i)*4096)
		testbed.Must(t, err)
	}
	if queue.Poll(done) != 0 {
		t.Errorf("the retry overtook its first attempt, with %v", write.Err)
	}
	close(backend.release)
	_, err = queue.Wait(t.Context(), done)
	testbed.Must(t, errors.Join(err, write.Err))
	backend.mu.Lock()
	defer backend.mu.Unlock()
	if w := backend.written; len(w) != 2 || !bytes.Equal(w[0], write.Data) || !bytes.Equal(w[1], write.Data) || backend.flushes == 0 {
		t.Errorf("%d attempts and %d flushes, or other data", len(w), backend.flushes)
	}
}

func TestRNBDFollowsAResize(t *testing.T) {
	server, url := serveRNBD(t, millrace.Volume{})
	device := testbed.Open(t, url)
	testbed.Must(t, server.Resize("disk", 32<<20))
	testbed.Eventually(t, "the client knows", func() bool { return device.Size() == 32<<20 })
	_, err := device.WriteAt(make([]byte, 4096), 31<<20)
	testbed.Must(t, err)
}
