package reactor

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func startLoop(t *testing.T) *Loop {
	t.Helper()
	l, err := New(false)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return l
}

// The callers are answered together. A turn that finds only some of their next requests has passed the others over.
func TestOnOnePWokenCallersRunBeforeTheDriverGoesOn(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const callers, rounds = 4, 3000
	doorbell, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(doorbell) })
	l := startLoop(t)
	var pending []*Waiter
	passedOver := 0
	answer := HandlerFunc(func(Events) {
		if len(pending) < callers {
			passedOver++
			return
		}
		for _, w := range pending {
			l.Signal(w)
		}
		pending = pending[:0]
	})
	if l.Call(func() { err = l.Watch(doorbell, Readable|OnlyNews, answer) }); err != nil {
		t.Fatal(err)
	}
	var group sync.WaitGroup
	for range callers {
		group.Go(func() {
			var w Waiter
			request := Func(func() {
				pending = append(pending, &w)
				_, _ = unix.Write(doorbell, wakeValue[:])
			})
			for range rounds {
				l.Wait(request, &w, false)
			}
		})
	}
	group.Wait()
	if passedOver > rounds/200 { // preemption explains a few
		t.Errorf("callers were passed over %d times in %d rounds", passedOver, rounds)
	}
}

func TestADesertedLoopKeepsItsTimersAndTakesGuestsAgain(t *testing.T) {
	l := startLoop(t)
	var w Waiter
	for range 3 {
		for visits := l.visits.Load(); l.visits.Load() == visits; { // until the resident has given way
			l.Wait(Func(func() { l.Signal(&w) }), &w, false)
		}
		var timer Timer
		deserted := make(chan bool)
		l.Call(func() { l.StartTimer(&timer, 2*guestGrace, Func(func() { deserted <- l.deserted() })) })
		runtime.GC() // scans the stack of a sleeper that has no P
		select {
		case was := <-deserted:
			if !was {
				t.Fatal("the loop still expects its guests")
			}
		case <-time.After(time.Minute):
			t.Fatal("the timer did not fire")
		}
	}
}
