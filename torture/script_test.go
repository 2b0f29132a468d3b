package torture

import (
	"math/rand/v2"
	"slices"

	"github.com/millrace-storage/millrace"
)

// step is one operation of a script.
type step struct {
	op           millrace.Op
	first, count int // blocks
	stamp        stamp
	fua          bool
	miss         bool // a compare-and-write that expects what was never there
}

// script makes batches of steps. It depends on nothing but its seed, so every host gets the same one.
type script struct {
	random *rand.Rand
	last   stamp
}

func newScript() *script { return &script{random: randomFor("script")} }

var mix = []millrace.Op{
	millrace.Read, millrace.Read, millrace.Read, millrace.Read, millrace.Read, millrace.Read,
	millrace.Write, millrace.Write, millrace.Write, millrace.Write, millrace.Write, millrace.Write,
	millrace.Discard, millrace.WriteZeroes, millrace.CompareAndWrite, millrace.CompareAndWrite,
}

// next returns up to 17 steps that may run at once, since no two overlap. A flush comes first.
func (s *script) next() (batch []step) {
	r := s.random
	if r.IntN(5) == 0 {
		batch = append(batch, step{op: millrace.Flush})
	}
	for range 1 + r.IntN(16) {
		// Sizes of every magnitude up to 512 KiB, half of them in whole pages.
		n := step{op: mix[r.IntN(len(mix))], count: 1 + r.IntN(1<<r.IntN(11))}
		if n.first = r.IntN(diskBlocks - n.count + 1); r.IntN(2) == 0 {
			n.first, n.count = n.first&^7, (n.count+7)&^7
		}
		if n.op == millrace.CompareAndWrite {
			n.count, n.miss = 1, r.IntN(2) == 0
		}
		if n.op == millrace.Write || n.op == millrace.CompareAndWrite {
			s.last++
			n.stamp, n.fua = s.last, r.IntN(8) == 0
		}
		if !slices.ContainsFunc(batch, func(o step) bool { return o.first < n.first+n.count && n.first < o.first+o.count }) {
			batch = append(batch, n)
		}
	}
	return batch
}
