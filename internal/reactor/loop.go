// Package reactor is one core's event loop: descriptors, pollers, timers and a mailbox.
//
// One goroutine at a time drives a loop, and everything that it calls is "on the loop": such code takes
// no lock and never blocks. Methods are for use on the loop unless they say otherwise.
//
// The driver is normally the loop's resident goroutine. A caller that waits for a result may take the
// seat as a guest instead (see Wait), which saves two hand-overs per I/O.
package reactor

import (
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Task is a unit of work. It is an interface so that long-lived objects can be queued without allocating.
type Task interface{ Run() }

// Func adapts a function to Task.
type Func func()

// Run calls f.
func (f Func) Run() { f() }

// Poller is a source of events that is read from memory, such as a completion queue.
type Poller interface {
	// Poll handles a bounded amount of work, and reports whether there was any.
	Poll() bool
	// Arm asks that the next event wake the loop. The loop polls once more before it sleeps.
	Arm()
}

// Stats counts what a loop has done.
type Stats struct {
	Wakeups uint64 // returns from sleep
}

// Loop is an event loop.
type Loop struct {
	Stats Stats

	descriptors
	pollers  []Poller
	timers   timerHeap
	deferred []Task
	flushed  []Task
	now      time.Duration
	spin     spinner
	yielded  time.Duration
	scratch  []byte
	pipe     []int
	stopped  bool
	roused   bool // a goroutine was made runnable since the driver last yielded

	mailboxMu sync.Mutex
	mailbox   []Task
	opened    []Task // the batch being run; swapped with mailbox
	closed    bool   // under mailboxMu
	hasMail   atomic.Bool
	asleep    atomic.Bool

	seat
	exited chan struct{}
}

var epoch = time.Now()

// Clock returns the monotonic time that loops count in. Any goroutine may call it.
func Clock() time.Duration { return time.Since(epoch) }

// New starts a loop. With spin, it keeps polling through short gaps between events instead of sleeping.
func New(spin bool) (*Loop, error) {
	l := &Loop{exited: make(chan struct{}), now: Clock()}
	l.spin.allowed = spin
	l.summon = make(chan struct{}, 1)
	if err := l.openDescriptors(); err != nil {
		return nil, fmt.Errorf("start an event loop: %w", err)
	}
	loops.Add(1)
	go l.reside()
	return l, nil
}

// Close stops the loop after the tasks posted so far. Call it off the loop.
func (l *Loop) Close() {
	l.Post(Func(func() { l.stopped = true }))
	<-l.exited
}

// finish runs the last mail, so that no accepted task is lost.
func (l *Loop) finish() {
	l.mailboxMu.Lock()
	l.closed = true
	l.mailboxMu.Unlock()
	l.readMail()
	l.closeDescriptors()
	l.DiscardPipe()
	loops.Add(-1)
	close(l.exited)
}

// Now returns Clock as of the start of this turn.
func (l *Loop) Now() time.Duration { return l.now }

// Scratch returns size bytes that belong to the running handler until it returns.
func (l *Loop) Scratch(size int) []byte {
	if len(l.scratch) < size {
		l.scratch = make([]byte, size)
	}
	return l.scratch[:size]
}

// AddPoller polls p on every turn.
func (l *Loop) AddPoller(p Poller) { l.pollers = append(l.pollers, p) }

// RemovePoller undoes AddPoller.
func (l *Loop) RemovePoller(p Poller) {
	// A new slice, since a turn may be ranging over the old one.
	l.pollers = slices.DeleteFunc(slices.Clone(l.pollers), func(other Poller) bool { return other == p })
}

// Defer runs t when the running handler has returned. This is how writes and posts are batched.
func (l *Loop) Defer(t Task) { l.deferred = append(l.deferred, t) }

// AfterFlush runs t once no deferred task is left, and so after all output has been flushed.
func (l *Loop) AfterFlush(t Task) { l.flushed = append(l.flushed, t) }

// Post runs t on the loop. Any goroutine may call it. It reports false if the loop has stopped.
func (l *Loop) Post(t Task) bool {
	l.mailboxMu.Lock()
	if l.closed {
		l.mailboxMu.Unlock()
		return false
	}
	l.mailbox = append(l.mailbox, t)
	l.hasMail.Store(true)
	l.rouse() // under the lock, which keeps the descriptor open
	l.mailboxMu.Unlock()
	if !l.taken.Load() {
		l.summonResident()
	}
	return true
}

func (l *Loop) rouse() {
	if l.asleep.Load() && l.asleep.CompareAndSwap(true, false) {
		_, _ = unix.Write(l.wakeFD, wakeValue[:]) // fails only when the counter is full, which also wakes
	}
}

// Call runs f on the loop, and waits for it and for what it defers: its posts have then reached their card.
// Call it off the loop. It reports false if the loop has stopped.
func (l *Loop) Call(f func()) bool {
	done := make(chan struct{})
	release := Func(func() { close(done); l.roused = true })
	if !l.Post(Func(func() { f(); l.AfterFlush(release) })) {
		return false
	}
	<-done
	return true
}

func (l *Loop) readMail() bool {
	if !l.hasMail.Load() {
		return false
	}
	l.mailboxMu.Lock()
	l.mailbox, l.opened = l.opened[:0], l.mailbox
	l.hasMail.Store(false)
	l.mailboxMu.Unlock()
	for _, t := range l.opened {
		t.Run()
	}
	clear(l.opened)
	l.settle()
	return true
}

// settle runs deferred work until none is left.
func (l *Loop) settle() {
	for next := 0; ; next++ {
		for i := 0; i < len(l.deferred); i++ { //nolint:intrange // tasks defer further tasks
			l.deferred[i].Run()
		}
		l.deferred = l.deferred[:0]
		if next == len(l.flushed) {
			l.flushed = l.flushed[:0]
			return
		}
		l.flushed[next].Run()
	}
}

func (l *Loop) pollAll() (worked bool) {
	for _, p := range l.pollers {
		if p.Poll() {
			worked = true
			l.settle()
		}
	}
	return worked
}

// turn gives every source one bounded chance, without blocking.
func (l *Loop) turn() bool {
	l.shareTime()
	l.now = Clock()
	mail := l.readMail()
	ready := l.checkDescriptors()
	polled := l.pollAll()
	return l.fireTimers() || mail || ready || polled
}

// step is one turn, or a sleep if turning no longer pays.
func (l *Loop) step() {
	switch {
	case !l.spin.worthwhile(l.now):
		l.sleep()
	case l.turn():
		l.spin.worked(l.now)
	default:
		l.spin.idled(l.now)
		l.yieldToRoused()
	}
}

// YieldWhenIdle says that the caller has made a goroutine runnable. That one waits in this thread's run queue, so
// the loop lets it run before it spins or blocks, which is quicker than waking another thread for it.
func (l *Loop) YieldWhenIdle() { l.roused = true }

// SleepWhenIdle says that the caller has handed work to other threads, from which a spinning loop would take the core.
func (l *Loop) SleepWhenIdle() { l.spin.credit = 0 }

// SpinBriefly says that work comes in batches. Those share the cost of a wake-up, so a long gap is not worth the core.
func (l *Loop) SpinBriefly() { l.spin.briefTill = l.now + briefSpell }

// sleep arms the pollers, polls once more, and only then blocks: an event between the last poll and the
// arming would raise no wake-up.
func (l *Loop) sleep() {
	l.shareTime()
	l.yieldToRoused()
	for _, p := range l.pollers {
		p.Arm()
	}
	if l.pollAll() {
		l.now = Clock()
		l.readMail()
		l.checkDescriptors()
		l.fireTimers()
		return
	}
	l.asleep.Store(true)
	timeout := l.untilNextTimer()
	if l.hasMail.Load() {
		timeout = 0
	}
	before := Clock()
	n := l.waitDescriptors(timeout, l.deserted())
	l.asleep.Store(false)
	l.Stats.Wakeups++
	l.now = Clock()
	l.spin.slept(before, l.now)
	l.readMail()
	l.dispatch(n)
	l.pollAll()
	l.fireTimers()
}

// reside is the resident goroutine: it drives whenever no guest does.
func (l *Loop) reside() {
	debug.SetPanicOnFault(true) // so that a mapped file which shrinks fails one request
	grace := time.NewTimer(guestGrace)
	defer grace.Stop()
	for {
		if l.taken.CompareAndSwap(false, true) {
			l.relieving = l.visits.Load() > 0
			for !l.stopped && (!l.wanted.Load() || l.followers.Load() > 0) {
				l.step()
			}
			if l.stopped {
				l.finish()
				return
			}
			l.wanted.Store(false)
			l.relieving = false
			l.leave()
		}
		l.standBy(grace)
	}
}
