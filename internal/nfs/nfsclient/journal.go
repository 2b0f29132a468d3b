package nfsclient

import (
	"errors"
	"fmt"
	"sync"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/nfs"
)

const (
	// At commitAt bytes the journal is committed in the background, and at twice that writes wait.
	commitAt = 8 << 20
	// entryCost bounds the number of tiny writes.
	entryCost = 64
	// replayGroup is how many writes are sent again per COMMIT, so that an interrupted recovery has got somewhere.
	replayGroup = 256
)

var errVerifier = errors.New("the server may have lost uncommitted writes, which will be sent again")

// journal keeps a copy of each write until the server has committed it. If the server's verifier changes, the path
// is given up, and the next Connect sends them all again, in order, before any other request flows. It is shared
// by a session's queues.
type journal struct {
	mu       sync.Mutex
	entries  fifo.Queue[entry]
	retired  uint64 // the number of the first of entries
	bytes    int
	verifier uint64 // that of all entries
	suspect  bool   // they may be lost, whatever the verifier
	lost     error  // they are, and no write or flush succeeds again
	size     int64  // of the file

	page  *page // takes the next entry
	used  int
	pages fifo.FreeList[page]
}

type page [engine.MaxBuffer]byte

type entry struct {
	offset int64
	data   []byte
	page   *page
}

func (j *journal) setSize(size int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.size = size
}

// state returns how much is uncommitted, and the number after the last entry.
func (j *journal) state() (bytes int, mark uint64, lost error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.bytes, j.retired + uint64(j.entries.Len()), j.lost
}

// record notes a write that the server has answered, and tells grew if that made the file longer. It reports false
// if earlier writes must be sent again first.
func (j *journal) record(offset int64, data []byte, durable bool, verifier uint64, grew func(int64)) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	empty := j.entries.Len() == 0
	if j.suspect = !empty && (j.suspect || verifier != j.verifier); j.suspect {
		return false
	}
	if end := offset + int64(len(data)); end > j.size {
		j.size = end
		grew(end)
	}
	if durable && empty { // otherwise a replay could put older data over it
		return true
	}
	if j.page == nil || j.used+len(data) > len(j.page) {
		j.page, j.used = j.pages.Get(), 0
	}
	kept := j.page[j.used : j.used+len(data)]
	j.used += copy(kept, data)
	j.entries.Push(entry{offset, kept, j.page})
	j.verifier, j.bytes = verifier, j.bytes+len(data)+entryCost
	return true
}

// settle takes the outcome of a COMMIT that was sent at a mark. It reports false if writes must be sent again.
func (j *journal) settle(mark, verifier uint64, succeeded bool) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	// After a failure, a later success says nothing about the data that was lost.
	if j.suspect = j.entries.Len() > 0 && (j.suspect || !succeeded || verifier != j.verifier); !j.suspect {
		j.retire(mark)
	}
	return !j.suspect
}

func (j *journal) retire(mark uint64) {
	for ; j.retired < mark; j.retired++ {
		e := j.entries.Pop()
		j.bytes -= len(e.data) + entryCost
		if j.entries.Len() == 0 {
			j.page = nil
		}
		if j.entries.Len() == 0 || j.entries.At(0).page != e.page {
			j.pages.Put(e.page)
		}
	}
}

// recover makes the entries durable, while no request flows and so no loop waits for the lock. If the server
// refuses them, they count as lost.
func (j *journal) recover(call caller, handle []byte) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.entries.Len() > 0 && !j.suspect {
		verifier, err := call.commit(handle)
		if j.suspect = err != nil || verifier != j.verifier; !j.suspect {
			j.retire(j.retired + uint64(j.entries.Len()))
		}
	}
	for j.entries.Len() > 0 {
		count := min(j.entries.Len(), replayGroup)
		if err := j.replay(call, handle, count); isStatus(err) && !errors.Is(err, nfs.TryLater) {
			j.lost, count = fmt.Errorf("earlier writes are lost: %w", explain(err)), j.entries.Len()
		} else if err != nil {
			return err
		}
		j.retire(j.retired + uint64(count))
	}
	j.suspect = false
	return nil
}

func (j *journal) replay(call caller, handle []byte, count int) error {
	var seen verifiers
	for i := range count {
		for e := *j.entries.At(i); len(e.data) > 0; {
			n, verifier, err := call.write(handle, e.data, e.offset)
			if err != nil {
				return err
			}
			seen.add(verifier)
			e.data, e.offset = e.data[n:], e.offset+int64(n)
		}
	}
	verifier, err := call.commit(handle)
	if seen.add(verifier); err == nil && seen.differ {
		return errVerifier
	}
	return err
}

// verifiers notices when a server's verifier changes.
type verifiers struct {
	last        uint64
	any, differ bool
}

func (v *verifiers) add(verifier uint64) {
	v.last, v.any, v.differ = verifier, true, v.differ || v.any && verifier != v.last
}
