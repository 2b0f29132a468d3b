package load

import (
	"encoding/binary"
	"fmt"

	"github.com/millrace-storage/millrace"
)

// maxVerifiedBlocks bounds a ledger. A verifying job stays within that many blocks per queue.
const maxVerifiedBlocks = 1 << 22

// ledger knows what each block should hold: a pattern made from its number and how often it was written.
type ledger struct {
	seed   uint64
	blocks []entry
}

type entry struct {
	writes      uint32
	known, busy bool
}

func newLedger(blocks int64, seed uint64) *ledger {
	return &ledger{seed: seed, blocks: make([]entry, min(blocks, maxVerifiedBlocks))}
}

func (l *ledger) seedOf(block int64) uint64 {
	return l.seed ^ uint64(block)<<32 ^ uint64(l.blocks[block].writes)
}

func (l *ledger) begin(block int64, r *millrace.Request) {
	e := &l.blocks[block]
	if e.busy = true; r.Op == millrace.Write {
		e.writes++
		fill(r.Data, l.seedOf(block))
	} else {
		clear(r.Data) // a read that moves nothing must not pass on what the buffer held
	}
}

func (l *ledger) end(block int64, r *millrace.Request) error {
	e := &l.blocks[block]
	if e.busy = false; r.Op == millrace.Write {
		e.known = r.Err == nil
	} else if r.Err == nil && e.known {
		state := l.seedOf(block)
		for at := 0; at < len(r.Data); at += 8 {
			if state = next(state); binary.LittleEndian.Uint64(r.Data[at:]) != state {
				return fmt.Errorf("the data at byte %d is not what was written", r.Offset+int64(at))
			}
		}
	}
	return r.Err
}

func fill(p []byte, state uint64) {
	for ; len(p) >= 8; p = p[8:] {
		state = next(state)
		binary.LittleEndian.PutUint64(p, state)
	}
}

// next is one step of a linear congruential generator, with Knuth's constants.
func next(state uint64) uint64 { return state*6364136223846793005 + 1442695040888963407 }
