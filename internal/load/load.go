// Package load drives a device with a synthetic workload, and measures it.
package load

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/offheap"
)

// maxMemory bounds the buffers of all requests in flight.
const maxMemory = 8 << 30

type pattern struct{ random, reads, writes bool }

var patterns = map[string]pattern{
	"read": {reads: true}, "write": {writes: true},
	"randread": {random: true, reads: true}, "randwrite": {random: true, writes: true},
	"randrw": {random: true, reads: true, writes: true},
}

// Job is a workload.
type Job struct {
	Pattern   string
	BlockSize int
	Depth     int // per queue
	Time      time.Duration
	Rate      int  // requests a second per queue; 0 for no limit
	Verify    bool // check every read of a block that the job wrote, and read all of them back at the end
}

// Writes reports whether the job changes the volume.
func (j *Job) Writes() bool { return patterns[j.Pattern].writes }

// Check refuses a job that no device could run.
func (j *Job) Check() error {
	switch p, known := patterns[j.Pattern]; {
	case !known:
		return fmt.Errorf("unknown pattern %q: choose randread, randwrite, read, write or randrw", j.Pattern)
	case j.Depth < 1 || j.Depth > 4096 || j.Time <= 0 || j.Rate < 0:
		return errors.New("the depth must be 1 to 4096, the time above zero, and the rate not negative")
	case j.Verify && !p.writes:
		return errors.New("only what was written can be verified: choose write, randwrite or randrw")
	}
	return nil
}

// Result is what a job achieved.
type Result struct {
	IOPS           float64 `json:"iops"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	Requests       int64   `json:"requests"`
	Errors         int64   `json:"errors"`
	Seconds        float64 `json:"seconds"`
	P50            float64 `json:"p50_us"`
	P99            float64 `json:"p99_us"`
	P999           float64 `json:"p999_us"`
	FirstError     error   `json:"-"`
}

// Run drives each queue from a goroutine of its own, until the job's time is up or ctx ends. The latter also
// ends the reading back.
func Run(ctx context.Context, info millrace.Info, queues []*millrace.Queue, job Job) (Result, error) {
	if err := job.Check(); err != nil {
		return Result{}, err
	}
	if job.BlockSize <= 0 || job.BlockSize%info.BlockSize != 0 || job.BlockSize > info.MaxTransfer || job.Verify && job.BlockSize%8 != 0 {
		return Result{}, fmt.Errorf("the request size must be a multiple of %d, up to %d", info.BlockSize, info.MaxTransfer)
	}
	share := info.Size / int64(job.BlockSize) / int64(len(queues))
	switch {
	case share == 0 || job.Verify && share < int64(job.Depth):
		return Result{}, fmt.Errorf("the volume's %d bytes are too few for this job", info.Size)
	case job.Writes() && info.ReadOnly:
		return Result{}, millrace.ErrReadOnly
	case len(queues)*job.Depth*job.BlockSize > maxMemory:
		return Result{}, errors.New("queues × depth × request size exceeds 8 GiB")
	}
	memory, err := offheap.Alloc(len(queues) * job.Depth * job.BlockSize)
	if err != nil {
		return Result{}, err
	}
	defer offheap.Free(memory)

	workers := make([]*worker, len(queues))
	for i, queue := range queues {
		workers[i] = newWorker(&job, queue, int64(i)*share, share, memory[i*job.Depth*job.BlockSize:])
	}
	var group sync.WaitGroup
	for _, w := range workers {
		group.Go(func() { w.run(ctx) })
	}
	group.Wait()
	return summarize(workers, job.BlockSize), nil
}

func summarize(workers []*worker, blockSize int) (r Result) {
	latencies := newHistogram()
	for _, w := range workers {
		latencies.Merge(w.latencies)
		r.Errors += w.errors
		r.Seconds = max(r.Seconds, w.elapsed.Seconds())
		if r.FirstError == nil {
			r.FirstError = w.firstError
		}
	}
	r.Requests = latencies.TotalCount()
	r.IOPS = float64(r.Requests) / r.Seconds
	r.BytesPerSecond = r.IOPS * float64(blockSize)
	microseconds := func(percentile float64) float64 { return float64(latencies.ValueAtPercentile(percentile)) / 1e3 }
	r.P50, r.P99, r.P999 = microseconds(50), microseconds(99), microseconds(99.9)
	return r
}

const maxLatency = int64(time.Hour)

func newHistogram() *hdrhistogram.Histogram { return hdrhistogram.New(1, maxLatency, 3) }
