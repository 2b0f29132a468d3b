package reactor

import (
	"runtime"
	"sync/atomic"
	"time"
)

// spinWindow is the longest gap that is worth polling through: a few times the cost of a wake-up.
const spinWindow = 50 * time.Microsecond

// maxSpinCredit is how many long gaps in a row make a loop stop spinning.
const maxSpinCredit = 4

// spinner keeps a loop polling while its gaps are short, and lets it sleep at once while they are long.
type spinner struct {
	allowed   bool
	credit    int
	idleSince time.Duration // zero while there is work
	pauses    uint
}

// crowded says that a spinning goroutine may hold the only P.
var crowded atomic.Bool

func init() { crowded.Store(runtime.GOMAXPROCS(0) == 1) }

func (s *spinner) worthwhile(now time.Duration) bool {
	return s.credit > 0 && (s.idleSince == 0 || now-s.idleSince < spinWindow)
}

func (s *spinner) worked() {
	if s.idleSince != 0 {
		s.idleSince = 0
		s.credit = min(s.credit+1, maxSpinCredit)
	}
}

func (s *spinner) idled(now time.Duration) {
	if s.idleSince == 0 {
		s.idleSince = now
	}
	s.pause()
}

func (s *spinner) slept(length time.Duration) {
	switch {
	case s.idleSince != 0: // a whole window was spun in vain
		s.idleSince = 0
		s.credit--
	case s.allowed && length < spinWindow/2:
		s.credit = min(s.credit+1, maxSpinCredit)
	}
}

// pause follows a fruitless turn. Yielding wakes other threads, so it is rare unless it is needed.
func (s *spinner) pause() {
	if s.pauses++; s.pauses%4096 == 0 {
		crowded.Store(runtime.GOMAXPROCS(0) == 1)
		runtime.Gosched()
	} else if s.pauses%16 == 0 && crowded.Load() {
		runtime.Gosched()
	}
}
