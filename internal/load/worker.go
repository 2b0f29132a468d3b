package load

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/millrace-storage/millrace"
)

// worker drives one queue over its own part of the volume.
type worker struct {
	job           *Job
	pattern       pattern
	queue         *millrace.Queue
	first, blocks int64
	cursor        int64
	random        *rand.Rand
	idle          []*millrace.Request
	done          []*millrace.Request
	ledger        *ledger // nil unless verifying

	latencies  *hdrhistogram.Histogram
	elapsed    time.Duration
	errors     int64
	firstError error
}

func newWorker(job *Job, queue *millrace.Queue, first, blocks int64, memory []byte) *worker {
	w := &worker{
		job: job, pattern: patterns[job.Pattern], queue: queue, first: first, blocks: blocks, latencies: newHistogram(),
		random: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())), done: make([]*millrace.Request, job.Depth),
	}
	if job.Verify {
		w.ledger = newLedger(blocks, w.random.Uint64())
		w.blocks = int64(len(w.ledger.blocks))
	}
	for i := range job.Depth {
		r := &millrace.Request{Data: memory[i*job.BlockSize:][:job.BlockSize]}
		fill(r.Data, w.random.Uint64()) // zeros would flatter storage that compresses
		w.idle = append(w.idle, r)
	}
	return w
}

func (w *worker) run(ctx context.Context) {
	start := time.Now()
	var submitted int64
	for now := time.Duration(0); w.queue.Outstanding() > 0 || w.goesOn(ctx, now); {
		more := w.goesOn(ctx, now)
		for ; more && len(w.idle) > 0; submitted++ {
			if w.job.Rate > 0 && float64(submitted) > now.Seconds()*float64(w.job.Rate) {
				break
			}
			op := millrace.Read
			if w.pattern.writes && (!w.pattern.reads || w.random.Uint64()&1 == 0) {
				op = millrace.Write
			}
			w.submit(op, w.nextBlock(), now)
		}
		done := w.wait()
		now = time.Since(start)
		for _, r := range done {
			if w.finish(r) {
				_ = w.latencies.RecordValue(min(int64(now)-int64(r.Tag), maxLatency)) // within the histogram's range
			}
		}
	}
	w.elapsed = time.Since(start)
	w.readBack(ctx)
}

func (w *worker) goesOn(ctx context.Context, now time.Duration) bool {
	return now < w.job.Time && ctx.Err() == nil && !errors.Is(w.firstError, millrace.ErrDisconnected)
}

// wait takes no context, since the buffers are in use until their requests are back.
func (w *worker) wait() []*millrace.Request {
	n, _ := w.queue.Wait(context.Background(), w.done) // only a context can fail it
	return w.done[:n]
}

func (w *worker) nextBlock() int64 {
	for {
		block := w.cursor
		if w.pattern.random {
			block = w.random.Int64N(w.blocks)
		} else if w.cursor++; w.cursor == w.blocks {
			w.cursor = 0
		}
		if w.ledger == nil || !w.ledger.blocks[block].busy {
			return block
		}
	}
}

func (w *worker) submit(op millrace.Op, block int64, now time.Duration) {
	r := w.idle[len(w.idle)-1]
	w.idle = w.idle[:len(w.idle)-1]
	r.Op, r.Offset, r.Tag = op, (w.first+block)*int64(w.job.BlockSize), uint64(now)
	if w.ledger != nil {
		w.ledger.begin(block, r)
	}
	w.queue.Submit(r)
}

// finish reports whether the request succeeded.
func (w *worker) finish(r *millrace.Request) bool {
	w.idle = append(w.idle, r)
	err := r.Err
	if w.ledger != nil {
		err = w.ledger.end(r.Offset/int64(w.job.BlockSize)-w.first, r)
	}
	if err != nil {
		if w.errors++; w.firstError == nil {
			w.firstError = err
		}
	}
	return err == nil
}

func (w *worker) readBack(ctx context.Context) {
	for block := int64(0); w.ledger != nil && (block < w.blocks && ctx.Err() == nil || w.queue.Outstanding() > 0); {
		for ; block < w.blocks && len(w.idle) > 0 && ctx.Err() == nil; block++ {
			if w.ledger.blocks[block].known {
				w.submit(millrace.Read, block, 0)
			}
		}
		for _, r := range w.wait() {
			w.finish(r)
		}
	}
}
