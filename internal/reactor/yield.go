package reactor

import (
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
	_ "unsafe" // for linkname
)

// timeSlice is well below the Go scheduler's. If that has to take a P from a goroutine that makes system calls,
// its monitor thread wakes every 20 µs for a while.
const timeSlice = 5 * time.Millisecond

// maxYields bounds the wait for woken goroutines, which may be on their way to another P.
const maxYields = 3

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

// These two are internal as well, and marked as kept.
//
//go:linkname enterLongSyscall runtime.entersyscallblock
func enterLongSyscall()

//go:linkname exitSyscall runtime.exitsyscall
func exitSyscall()

// epollWaitWithoutP gives up the P at once. A plain system call keeps it until the scheduler's monitor notices,
// which takes up to 20 ms in a busy program. The stack must not grow in between, so only syscall's raw call will do.
//
//go:nosplit
//go:norace
func epollWaitWithoutP(fd, events, count, milliseconds uintptr) int {
	enterLongSyscall()
	n, _, _ := syscall.RawSyscall6(syscall.SYS_EPOLL_PWAIT, fd, events, count, milliseconds, 0, 0)
	exitSyscall()
	return int(n)
}

// yieldToRoused runs the goroutines that the loop has woken. Now and then the scheduler returns to a yielding
// goroutine first, and a guest would then keep the P from its followers for a whole slice, so it tries again.
func (l *Loop) yieldToRoused() {
	for tries := 0; tries < maxYields && (l.roused || l.waking.Load() > 0); tries++ {
		l.roused = false
		runtime.Gosched()
	}
}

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
