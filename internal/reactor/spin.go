package reactor

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// minSpin is a gap that is always worth polling through: a few times the cost of a wake-up.
	minSpin = 50 * time.Microsecond
	// Where the work between two gaps takes longer than lightWork, the requests are large or the machine is slow,
	// and the peer needs longer too. The excess, up to heavyWork, adds a multiple of itself to minSpin.
	lightWork, heavyWork = 20 * time.Microsecond, 80 * time.Microsecond
	spinPerWork          = 16
	// briefSpell is how long SpinBriefly lasts.
	briefSpell = 20 * time.Millisecond
	// maxSpinCredit is how many long gaps in a row make a loop stop spinning.
	maxSpinCredit = 4
)

// spinner keeps a loop polling while its gaps are short, and lets it sleep at once while they are long.
type spinner struct {
	allowed   bool
	briefTill time.Duration
	credit    int
	idleSince time.Duration // zero while there is work
	busySince time.Duration
	burst     time.Duration // the usual length of the work between two gaps
	pauses    uint
}

func (s *spinner) window() time.Duration {
	if s.busySince < s.briefTill {
		return minSpin
	}
	return minSpin + spinPerWork*max(s.burst-lightWork, 0)
}

func (s *spinner) worthwhile(now time.Duration) bool {
	return s.credit > 0 && (s.idleSince == 0 || now-s.idleSince < s.window())
}

func (s *spinner) worked(since time.Duration) {
	if s.idleSince != 0 {
		s.idleSince, s.busySince = 0, since
		s.credit = min(s.credit+1, maxSpinCredit)
	}
}

func (s *spinner) endBurst(now time.Duration) {
	s.burst += (min(now-s.busySince, heavyWork) - s.burst) / 8
}

func (s *spinner) idled(now time.Duration) {
	if s.idleSince == 0 {
		s.endBurst(now)
		s.idleSince = now
	}
	s.pause()
}

func (s *spinner) slept(from, until time.Duration) {
	if s.idleSince != 0 { // a whole window was spun in vain
		s.credit--
	} else if s.endBurst(from); s.allowed && until-from < s.window()/2 {
		s.credit = min(s.credit+1, maxSpinCredit)
	}
	s.idleSince, s.busySince = 0, until
}

// pause follows a fruitless turn. What the loop waits for may need its core, as an emulated card does.
func (s *spinner) pause() {
	if s.pauses++; s.pauses%16 != 0 {
		return
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
	if crowded.Load() {
		runtime.Gosched()
	}
}
