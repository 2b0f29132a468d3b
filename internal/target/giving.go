package target

import (
	"os"
	"sync/atomic"
	"time"

	"github.com/millrace-storage/millrace/internal/pageset"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/volume"
)

const (
	// minGiven is the least read for which the extra system calls cost less than the copy.
	minGiven = 32 << 10
	// quietBeforeGiving keeps a volume that is also being written from paying for new pages again and again.
	quietBeforeGiving = time.Second
	renewalChunk      = 64 << 10
)

// giving lets large reads hand a volume's own pages to the kernel, which may refer to them for as long as a
// peer delays reading. So those pages never change again: a write first replaces them. Its methods need the
// range locked, and do nothing on a nil giving.
type giving struct {
	volume    volume.Renewer
	given     *pageset.Set
	any       atomic.Bool  // saves writes the look-up on a volume that has never given
	lastWrite atomic.Int64 // roughly, by reactor.Clock
}

func newGiving(v volume.Volume) *giving {
	renewer, ok := v.(volume.Renewer)
	if !ok || os.Getpagesize() != 1<<stripeShift { // a writer must hold whole pages
		return nil
	}
	g := &giving{volume: renewer, given: pageset.New(v.Size())}
	g.lastWrite.Store(int64(reactor.Clock() - quietBeforeGiving))
	return g
}

// give reports whether a range's pages may be given away, and if so remembers that they were.
func (g *giving) give(offset, length int64, now time.Duration) bool {
	if g == nil || length < minGiven || offset+length > g.given.Size() || now-time.Duration(g.lastWrite.Load()) < quietBeforeGiving {
		return false
	}
	if !g.any.Load() {
		g.any.Store(true)
	}
	g.given.Add(offset, length)
	return true
}

// reclaim makes a range safe to change.
func (g *giving) reclaim(offset, length int64, now time.Duration) error {
	if g == nil {
		return nil
	}
	if now-time.Duration(g.lastWrite.Load()) > quietBeforeGiving/16 {
		g.lastWrite.Store(int64(now))
	}
	if !g.any.Load() || !g.given.HasAny(offset, length) {
		return nil
	}
	const page = 1 << stripeShift
	for at, end := offset&^(page-1), (offset+length+page-1)&^(page-1); at < end; at += renewalChunk {
		if n := min(renewalChunk, end-at); g.given.HasAny(at, n) {
			if err := g.volume.Renew(at, int(n)); err != nil {
				return err
			}
			g.given.Remove(at, n)
		}
	}
	return nil
}
