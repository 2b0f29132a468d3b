package folder

import (
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/reactor"
)

const (
	// remembered bounds each generation of a table, and with that the memory of an export.
	remembered = 1 << 17
	hintSlots  = 1 << 21
	censusBits = 1 << 25
	// maxDepth ends a loop of places that are out of date.
	maxDepth = 4096
	forever  = time.Duration(1<<63 - 1)
)

// recent is a map that forgets what was not used lately.
type recent[K comparable, V any] struct{ young, old map[K]V }

func (r *recent[K, V]) get(key K) (V, bool) {
	value, ok := r.young[key]
	if !ok {
		if value, ok = r.old[key]; ok {
			r.put(key, value)
		}
	}
	return value, ok
}

func (r *recent[K, V]) put(key K, value V) {
	if r.young == nil || r.full() {
		r.young, r.old = map[K]V{}, r.young
	}
	r.young[key] = value
}

func (r *recent[K, V]) full() bool { return len(r.young) >= remembered }

func (r *recent[K, V]) remove(key K) {
	delete(r.young, key)
	delete(r.old, key)
}

// place is a name in a folder.
type place struct {
	parent uint64
	name   string
}

// places is where inodes were last seen. It is only ever a guess: what it leads to is checked.
type places struct {
	mu             sync.Mutex
	folders, files recent[uint64, place] // apart, so that many files do not push out the folders above them
	// hints outlasts the tables: for each inode number modulo hintSlots, the folder that it was in.
	hints []byte
	// missing has the time until which a search for a file is pointless.
	missing recent[identity, time.Duration]
	// census has a bit for each inode number, modulo its size, that was seen since the last whole search began. Until
	// censusEnd the others count as missing, so that deleting many files here does not cost a search for each.
	census    []byte
	censusEnd time.Duration
}

func (p *places) init() (err error) {
	if p.hints, err = offheap.Alloc(8*hintSlots + censusBits/8); err == nil {
		p.census = p.hints[8*hintSlots:]
	}
	return err
}

func (p *places) free() { offheap.Free(p.hints) }

func (p *places) beginCensus() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.censusEnd = 0
	clear(p.census)
}

func (p *places) trustCensus(until time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.censusEnd = until
}

// note records a place. One that is seen only in passing pushes out no other.
func (p *places) note(inode uint64, at place, isFolder, inPassing bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	binary.NativeEndian.PutUint64(p.hints[inode%hintSlots*8:], at.parent)
	p.census[inode%censusBits/8] |= 1 << (inode % 8)
	table, other := &p.files, &p.folders
	if isFolder {
		table, other = other, table
	}
	if other.remove(inode); !inPassing || !table.full() {
		table.put(inode, at)
	}
}

func (p *places) hint(inode uint64) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return binary.NativeEndian.Uint64(p.hints[inode%hintSlots*8:])
}

// path returns the names that lead from root to an inode, and its parent.
func (p *places) path(inode, root uint64) (names []string, parent uint64, known bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for parent = root; inode != root; {
		at, ok := p.folders.get(inode)
		if !ok && names == nil {
			at, ok = p.files.get(inode)
		}
		if !ok || len(names) == maxDepth {
			return nil, 0, false
		}
		if names == nil {
			parent = at.parent
		}
		names, inode = append(names, at.name), at.parent
	}
	slices.Reverse(names)
	return names, parent, true
}

// markMissing spares searches for a file until a time. Forever, it also forgets the file's place.
func (p *places) markMissing(id identity, until time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.missing.put(id, until); until == forever {
		p.files.remove(id.inode)
		p.folders.remove(id.inode)
	}
}

func (p *places) isMissing(id identity) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	until, _ := p.missing.get(id)
	if p.census[id.inode%censusBits/8]&(1<<(id.inode%8)) == 0 {
		until = max(until, p.censusEnd)
	}
	return reactor.Clock() < until
}
