package engine

import (
	"fmt"
	"log/slog"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/uring"
)

const ringEntries = 1024

// Vector is one event loop and what it owns.
type Vector struct {
	*reactor.Loop
	Index  int
	engine *Engine
	polled bool
	placed int // under engine.mu

	// On the loop:
	buffers   *pool
	endpoints map[*Endpoint]struct{}
	ending    bool
	ring      *uring.Ring
	ringTried bool
	batch     []rdma.Completion
	counters  Stats

	setupMu  sync.Mutex // held across blocking verbs, so never taken on the loop
	stations map[rdma.Device]*station
}

// Stats is a vector's counters and its use of resources.
type Stats struct {
	Connections  int    `json:"connections"`
	Wakeups      uint64 `json:"wakeups"`
	Polls        uint64 `json:"polls"`       // those that found completions
	EmptyPolls   uint64 `json:"empty_polls"` // those that found none
	Completions  uint64 `json:"completions"`
	CQs          int    `json:"cqs"`
	CQEntries    int    `json:"cq_entries"`
	CQReserved   int    `json:"cq_reserved"`
	SRQEntries   int    `json:"srq_entries"`
	ReceiveBytes int    `json:"receive_bytes"` // in shared and private receive queues
	BufferBytes  int    `json:"buffer_bytes"`  // claimed by commands
}

func (e *Engine) newVector(index int, polled bool) (*Vector, error) {
	loop, err := reactor.New(e.config.Spin)
	if err != nil {
		return nil, err
	}
	v := &Vector{
		Loop: loop, Index: index, engine: e, polled: polled, batch: make([]rdma.Completion, e.config.PollBatch),
		endpoints: map[*Endpoint]struct{}{}, stations: map[rdma.Device]*station{},
	}
	v.buffers = newPool(v, nil, nil)
	if e.config.Pin && !polled {
		v.Call(func() { err = pinThread(index) })
		if err != nil {
			v.Stop()
			return nil, fmt.Errorf("pin vector %d to a core: %w", index, err)
		}
	}
	return v, nil
}

// NewPolledVector makes a private vector for a poll queue. Its connections get CQs of their own, which the
// goroutine that waits polls directly. The caller closes those connections, and then calls Stop.
func (e *Engine) NewPolledVector(index int) (*Vector, error) { return e.newVector(index, true) }

// pinThread ties the calling goroutine to the n-th core that the process may use.
func pinThread(n int) error {
	var allowed, chosen unix.CPUSet
	if err := unix.SchedGetaffinity(unix.Getpid(), &allowed); err != nil {
		return err
	}
	n %= allowed.Count()
	for core := 0; n >= 0; core++ {
		if allowed.IsSet(core) {
			if n--; n < 0 {
				chosen.Set(core)
			}
		}
	}
	runtime.LockOSThread()
	return unix.SchedSetaffinity(0, &chosen)
}

// Log returns the engine's logger.
func (v *Vector) Log() *slog.Logger { return v.engine.Log }

// Ring returns the vector's io_uring, or nil where the system forbids one. Call it on the loop.
func (v *Vector) Ring() *uring.Ring {
	if !v.ringTried {
		v.ringTried = true
		var err error
		if v.ring, err = uring.New(v.Loop, ringEntries, false); err != nil {
			v.engine.Log.Info("file I/O goes through worker threads", "cause", err)
		}
	}
	return v.ring
}

// Snapshot returns the vector's figures. Call it off the loop.
func (v *Vector) Snapshot() (s Stats) {
	v.Call(func() {
		s = v.counters
		s.Wakeups, s.Connections = v.Stats.Wakeups, len(v.endpoints)
	})
	v.setupMu.Lock()
	defer v.setupMu.Unlock()
	for _, station := range v.stations {
		station.addStats(&s)
	}
	return s
}

func (v *Vector) endConnections() {
	v.ending = true
	for endpoint := range v.endpoints {
		endpoint.Close(ErrClosed)
	}
}

// Stop ends a vector that has no connections left. Call it off the loop.
func (v *Vector) Stop() {
	v.setupMu.Lock()
	defer v.setupMu.Unlock()
	for _, station := range v.stations {
		station.close()
	}
	clear(v.stations)
	v.Call(func() {
		if v.ring != nil {
			v.ring.Close()
		}
		v.StopTimer(&v.buffers.trim)
	})
	v.Close()
	v.buffers.free()
}
