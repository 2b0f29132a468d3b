package rtrs_test

import (
	"bytes"
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/load"
	"github.com/millrace-storage/millrace/internal/rtrs"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// silenceCounter is a log that counts the paths that were lost for want of a heartbeat.
type silenceCounter struct{ atomic.Int32 }

func (c *silenceCounter) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("no heartbeat")) {
		c.Add(1)
	}
	return len(line), nil
}

func setHeartbeat(t *testing.T, interval time.Duration) {
	usual := rtrs.HeartbeatInterval
	rtrs.HeartbeatInterval = interval
	t.Cleanup(func() { rtrs.HeartbeatInterval = usual })
}

// The request timeout is out of reach, so that only the heartbeat can notice.
func TestASilentPathFailsOverByHeartbeat(t *testing.T) {
	setHeartbeat(t, 200*time.Millisecond)
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:8M"}}, Protocols: []string{"rnbd"}})
	relays := []*testbed.Relay{testbed.NewRelay(t, server.URL("rnbd", "mem")), testbed.NewRelay(t, server.URL("rnbd", "mem"))}
	var silences silenceCounter
	client := &millrace.Client{Logger: slog.New(slog.NewTextHandler(&silences, nil))}
	device, err := client.Open(t.Context(), relays[0].URL+"?nr_io_queues=2&io_timeout=1h&mp_policy=round-robin&path="+relays[1].Address)
	testbed.Must(t, err)
	defer device.Close()

	// The job has the first half of the volume.
	queue, err := device.Queue(1)
	testbed.Must(t, err)
	half, jobDone := device.Info(), make(chan struct{})
	half.Size /= 2
	ctx, stop := context.WithCancel(t.Context())
	defer func() { stop(); <-jobDone }()
	go func() {
		defer close(jobDone)
		job := load.Job{Pattern: "randrw", BlockSize: 4096, Depth: 16, Time: time.Hour, Rate: 2000, Verify: true}
		if result, err := load.Run(ctx, half, []*millrace.Queue{queue}, job); err != nil || result.Errors > 0 || result.Requests == 0 {
			t.Errorf("%+v, %v", result, err)
		}
	}()

	patient, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	const pieces = 8 // enough for some to take either path
	write := func(data []byte) {
		for i := range pieces {
			_, err := device.WriteAtContext(patient, data, half.Size+int64(i*len(data)))
			testbed.Must(t, err)
		}
	}
	for i, relay := range relays {
		relay.Refuse(true)
		relay.Freeze()
		write(testbed.Bytes(1, 4096))
		newer := testbed.Bytes(uint64(2+i), 4096)
		write(newer)
		testbed.Eventually(t, "the path is given up", func() bool { return !device.Paths()[i].Connected })
		relay.Thaw()
		testbed.Eventually(t, "what was held back is delivered", relay.Idle)
		relay.Refuse(false)
		testbed.Eventually(t, "the path is back", func() bool { return device.Paths()[i].Connected })
		got := make([]byte, pieces*len(newer))
		if _, err := device.ReadAtContext(patient, got, half.Size); err != nil || !bytes.Equal(got, bytes.Repeat(newer, pieces)) {
			t.Fatalf("path %d: an old write landed, or: %v", i, err)
		}
	}
	if silences.Load() < 2 {
		t.Errorf("%d paths were lost for want of a heartbeat", silences.Load())
	}
}
