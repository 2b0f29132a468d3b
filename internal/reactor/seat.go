package reactor

import (
	"runtime"
	"sync/atomic"
	"time"
)

// guestGrace is how long a loop may go undriven after a guest has left. The next guest is likely to come
// sooner, and should find the seat free.
const guestGrace = 10 * time.Millisecond

// seat decides who drives.
type seat struct {
	taken     atomic.Bool
	wanted    atomic.Bool   // a guest found it taken
	followers atomic.Int32  // goroutines that block until the driver signals them
	waking    atomic.Int32  // followers that were signalled, and have yet to run
	visits    atomic.Uint32 // guests so far
	summon    chan struct{}
	relieving bool // the driver is the resident, in place of guests
}

// deserted reports whether the loop's callers have turned to other work, so that a sleep is likely to be long.
func (s *seat) deserted() bool { return s.relieving && !s.wanted.Load() && s.followers.Load() == 0 }

// Waiter lets one goroutine wait for something that happens on one loop. It may be reused.
type Waiter struct {
	state atomic.Int32
	wake  chan struct{}
}

const (
	waiting int32 = iota
	following
	signalled
)

// Signal ends w's current or next wait. Signals that nobody has waited for count as one.
func (l *Loop) Signal(w *Waiter) {
	if w.state.Swap(signalled) == following {
		l.followers.Add(-1)
		l.waking.Add(1)
		w.wake <- struct{}{}
	}
}

// Wait runs start, if not nil, on the loop, and returns once w is signalled. Call it off the loop. If the
// seat is free the caller drives the loop itself. With busy, it never sleeps.
func (l *Loop) Wait(start Task, w *Waiter, busy bool) {
	for !l.enter(start) {
		start = nil
		if !busy {
			l.follow(w)
			return
		}
		if w.state.CompareAndSwap(signalled, waiting) {
			return
		}
		runtime.Gosched()
	}
	for w.state.Load() != signalled {
		if !busy {
			l.step()
		} else if !l.turn() {
			l.spin.pause()
		}
	}
	w.state.Store(waiting)
	l.leave()
}

// Visit runs start, if not nil, on the loop, and drives one turn if the seat is free. Call it off the
// loop. It never blocks.
func (l *Loop) Visit(start Task) {
	if !l.enter(start) {
		runtime.Gosched()
		return
	}
	if !l.turn() {
		l.spin.pause()
	}
	l.leave()
}

// enter runs start in the seat, or else leaves it to the driver and asks for the seat.
func (l *Loop) enter(start Task) bool {
	if l.taken.CompareAndSwap(false, true) {
		l.visits.Add(1)
		l.wanted.Store(false)
		if start != nil {
			l.readMail() // what this caller posted earlier comes first
			start.Run()
			l.settle()
		}
		return true
	}
	if asked := l.wanted.Swap(true); start == nil && !asked {
		start = Func(nothing) // only to wake the driver
	}
	if start != nil {
		l.Post(start)
	}
	return false
}

func nothing() {}

func (l *Loop) follow(w *Waiter) {
	if w.wake == nil {
		w.wake = make(chan struct{}, 1)
	}
	l.followers.Add(1)
	if w.state.CompareAndSwap(waiting, following) {
		if !l.taken.Load() {
			l.summonResident()
		}
		<-w.wake
		l.waking.Add(-1)
	} else {
		l.followers.Add(-1)
	}
	w.state.Store(waiting)
}

func (l *Loop) leave() {
	stopped := l.stopped
	l.taken.Store(false)
	if stopped || l.followers.Load() > 0 || l.hasMail.Load() {
		l.summonResident()
	}
}

func (l *Loop) summonResident() {
	select {
	case l.summon <- struct{}{}:
	default:
	}
}

// standBy returns when the resident is needed, or guests have stopped coming.
func (l *Loop) standBy(grace *time.Timer) {
	for {
		visits := l.visits.Load()
		grace.Reset(guestGrace)
		select {
		case <-l.summon:
			return
		case <-grace.C:
			if l.visits.Load() == visits {
				return
			}
		}
	}
}
