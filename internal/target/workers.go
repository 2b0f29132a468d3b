package target

import (
	"sync"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// maxWorkers bounds the blocking calls on one volume, so that a hung one starves no other.
const maxWorkers = 32

// Workers runs blocking tasks off the loops, on goroutines that start as they are needed. Its methods are
// safe for concurrent use, and the zero value is ready.
type Workers struct {
	mu            sync.Mutex
	wake          sync.Cond
	queue         fifo.Queue[reactor.Task]
	started, idle int
	stopped       bool
	running       sync.WaitGroup
}

// Submit queues t without blocking. Call it on the loop from. It reports false after Stop.
func (w *Workers) Submit(from *reactor.Loop, t reactor.Task) bool {
	from.YieldWhenIdle()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopped {
		return false
	}
	w.queue.Push(t)
	if w.idle > 0 {
		w.idle--
		w.wake.Signal()
	} else if w.started < maxWorkers {
		if w.started++; w.started == 1 {
			w.wake.L = &w.mu
		}
		w.running.Go(w.work)
	}
	return true
}

func (w *Workers) work() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.queue.Len() > 0 || !w.stopped {
		if w.queue.Len() == 0 {
			w.idle++
			w.wake.Wait()
			continue
		}
		t := w.queue.Pop()
		w.mu.Unlock()
		t.Run()
		w.mu.Lock()
	}
}

// Stop waits for the tasks submitted so far.
func (w *Workers) Stop() {
	w.mu.Lock()
	w.stopped = true
	w.wake.Broadcast()
	w.mu.Unlock()
	w.running.Wait()
}
