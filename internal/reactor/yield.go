package reactor

import (
	"runtime"
	"sync/atomic"
	"time"
	_ "unsafe" // for linkname
)

// timeSlice is well below the Go scheduler's. If that has to take a P from a goroutine that makes system calls,
// its monitor thread wakes every 20 µs for a while.
const timeSlice = 5 * time.Millisecond

var (
	loops   atomic.Int32 // in this process
	crowded atomic.Bool  // a spinning goroutine may hold the only P
)

func init() { crowded.Store(runtime.GOMAXPROCS(0) == 1) }

// yieldInPlace starts a new time slice on the same thread, where Gosched wakes another thread and often moves
// there. It seldom runs goroutines that wait for any P. It is internal, but marked as kept: go.dev/issue/67401.
//
//go:linkname yieldInPlace runtime.goyield
func yieldInPlace()

// shareTime lets other goroutines run once per slice.
func (l *Loop) shareTime() {
	if l.now-l.yielded < timeSlice {
		return
	}
	l.yielded = l.now
	procs := runtime.GOMAXPROCS(0)
	crowded.Store(procs == 1)
	if procs > int(loops.Load()) {
		yieldInPlace()
	} else {
		runtime.Gosched()
	}
}
