package torture

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// onEach runs a test for each scheme, side by side since faults mean waiting, and checks that nothing leaks.
func onEach(t *testing.T, schemes []string, test func(t *testing.T, scheme string, m mode)) {
	leaveNothing(t)
	var running sync.WaitGroup
	for i, scheme := range schemes {
		running.Go(func() {
			for j, m := range modes {
				if *long || j == i%2 { // the first two never spin
					t.Run(scheme+"/"+m.name, func(t *testing.T) { test(t, scheme, m) })
				}
			}
		})
	}
	running.Wait()
}

func serveFor(t *testing.T, m mode, v millrace.Volume) *millrace.Server {
	config := configFor(v)
	config.Engine = m.engine
	return testbed.Serve(t, config)
}

func (h *host) finish(t *testing.T, server *millrace.Server) {
	t.Helper()
	testbed.Must(t, h.settle())
	testbed.Must(t, h.device.Close())
	mustFreeBuffers(t, server)
}

func TestCutsAtAnyByte(t *testing.T) {
	onEach(t, allSchemes(t), func(t *testing.T, scheme string, m mode) {
		v, _ := file("", false)(t, scheme)
		server := serveFor(t, m, v)
		relay := testbed.NewRelay(t, urlOf(server, scheme, v.Name))
		h, random := newHost().connect(t, relay.URL, m), randomFor(t.Name())
		h.excuses = unknownOutcome
		for range amount(10, 150) {
			relay.CutAfter(random.Int64N(1 << random.IntN(20)))
			testbed.Must(t, h.play(3))
		}
		h.finish(t, server)
	})
}

// A write sticks in the back end, its connection is cut, and the host goes on through a new one.
func TestStalledWritesNeverLandLate(t *testing.T) {
	onEach(t, diskSchemes(t), func(t *testing.T, scheme string, m mode) {
		var toCut atomic.Pointer[testbed.Relay]
		var stalling sync.WaitGroup
		d := newDrive()
		d.fault = func(writing bool) error {
			if relay := toCut.Load(); writing && relay != nil && toCut.CompareAndSwap(relay, nil) {
				relay.Cut()
				time.Sleep(250 * time.Millisecond) // longer than a reconnect
				stalling.Done()
			}
			return nil
		}
		server := serveFor(t, m, millrace.Volume{Name: "disk", Backend: d})
		relay := testbed.NewRelay(t, server.URL(scheme, "disk"))
		h := newHost().connect(t, relay.URL, m)
		h.excuses = unknownOutcome
		for range amount(2, 25) {
			stalling.Add(1)
			for toCut.Store(relay); toCut.Load() != nil; {
				testbed.Must(t, h.play(1))
			}
			h.last++ // whatever is stuck now has newer data to spoil
			testbed.Must(t, h.run([]step{{op: millrace.Write, count: diskBlocks, stamp: h.last}}))
			stalling.Wait()
			testbed.Must(t, h.audit())
		}
		h.finish(t, server)
	})
}

func TestAFailingBackEnd(t *testing.T) {
	onEach(t, diskSchemes(t), func(t *testing.T, scheme string, m mode) {
		var mu sync.Mutex
		d, random, failing := newDrive(), randomFor(t.Name()), false
		d.fault = func(bool) error {
			mu.Lock()
			defer mu.Unlock()
			if failing && random.IntN(8) == 0 {
				return []error{unix.EIO, unix.ENOSPC}[random.IntN(2)]
			}
			return nil
		}
		setFailing := func(on bool) { mu.Lock(); failing = on; mu.Unlock() }
		server := serveFor(t, m, millrace.Volume{Name: "disk", Backend: d})
		h := newHost().connect(t, server.URL(scheme, "disk"), m)
		h.excuses = func(r *millrace.Request) bool { return !errors.Is(r.Err, millrace.ErrDisconnected) }
		setFailing(true)
		testbed.Must(t, h.play(amount(50, 2000)))
		if h.excused == 0 {
			t.Error("no failure reached the host")
		}
		setFailing(false)
		h.excuses = newHost().excuses
		h.finish(t, server)
	})
}

// cutPower cuts the drive's power in the middle of the script, again and again, and returns the first wrong answer.
func cutPower(t *testing.T, scheme string, m mode, d *drive, cuts int) error {
	h, random := newHost(), randomFor(t.Name())
	for cut := 0; ; cut++ {
		server := serveFor(t, m, millrace.Volume{Name: "disk", Backend: d})
		h.connect(t, server.URL(scheme, "disk"), m).excuses = newHost().excuses
		if err := h.audit(); err != nil || cut == cuts {
			return err
		}
		h.model.flushed() // what it woke up with is on the medium

		testbed.Must(t, d.powered(func() { d.callsLeft = random.IntN(150) }))
		h.excuses = func(*millrace.Request) bool { return true }
		for h.excused = 0; h.excused == 0; {
			if err := h.play(1); err != nil {
				return err
			}
		}
		if d.powered(func() {}) == nil {
			t.Fatal("a request failed while there was power")
		}
		_, _ = h.device.Close(), server.Close(t.Context()) // the last flush fails
		h.model.lostPower()
		d = d.afterPowerCut(float64(cut%2)/2, random)
	}
}

func TestPowerCutsLoseNothingThatWasSynced(t *testing.T) {
	onEach(t, diskSchemes(t), func(t *testing.T, scheme string, m mode) {
		testbed.Must(t, cutPower(t, scheme, m, newDrive(), amount(5, 100)))
	})
}

func TestTheModelCatchesAMissingSync(t *testing.T) {
	onEach(t, diskSchemes(t), func(t *testing.T, scheme string, m mode) {
		d := newDrive()
		d.neverSync = true
		if err := cutPower(t, scheme, m, d, 20); !errors.Is(err, errWrongData) {
			t.Fatalf("got %v", err)
		}
	})
}
