package folder

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/reactor"
)

const (
	// maxOpen bounds the files that stay open between calls.
	maxOpen = 512
	// trustFor is how long an open file is used without checking that it is still inside the export.
	trustFor = time.Second
	// idleFor is how long after that it stays open.
	idleFor = 2 * time.Second
)

// fileTable keeps files open between calls. One that has unsynced data is never closed: the kernel could forget
// that writing it back failed.
type fileTable struct {
	quick [1024]atomic.Pointer[File] // by inode number; a guess, read without the lock

	mu      sync.Mutex
	open    map[identity]*File
	stopped chan struct{}
	sweeper sync.WaitGroup
}

func (t *fileTable) start() {
	t.open, t.stopped = map[identity]*File{}, make(chan struct{})
	t.sweeper.Go(func() {
		ticker := time.NewTicker(idleFor)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				_ = t.sweep(reactor.Clock()-idleFor, 0) // hosts learn of a failure through the verifier
			case <-t.stopped:
				return
			}
		}
	})
}

func (t *fileTable) stop() error {
	close(t.stopped)
	t.sweeper.Wait()
	err := t.sweep(forever, 0)
	for _, file := range t.open { // a read is still on its way from the disk
		file.Release()
	}
	return err
}

func (t *fileTable) slot(id identity) *atomic.Pointer[File] {
	return &t.quick[id.inode%uint64(len(t.quick))]
}

// sweep syncs and closes files whose trust ended before a time, until only keep are open.
func (t *fileTable) sweep(before time.Duration, keep int) (err error) {
	t.mu.Lock()
	files := slices.Collect(maps.Values(t.open))
	t.mu.Unlock()
	for _, file := range files[min(keep, len(files)):] {
		if time.Duration(file.trusted.Load()) >= before || !file.hold() {
			continue
		}
		if file.dirty.Load() {
			_, failure := file.sync()
			err = errors.Join(err, failure)
		}
		file.Release()
		t.closeIfIdle(file)
	}
	return err
}

func (t *fileTable) closeIfIdle(file *File) {
	t.mu.Lock()
	idle := t.open[file.id] == file && file.holders.CompareAndSwap(1, 0)
	if idle && file.dirty.Load() {
		file.holders.Store(1)
		idle = false
	}
	if idle {
		delete(t.open, file.id)
	}
	if t.mu.Unlock(); idle {
		file.close()
	}
}

// discard closes a deleted file, once the calls that use it are done.
func (t *fileTable) discard(c *Caller, id identity) {
	t.mu.Lock()
	file := t.open[id]
	delete(t.open, id)
	t.mu.Unlock()
	switch {
	case file == nil:
	case c.NoWait:
		file.Release()
	case file.holders.Add(-1) == 0:
		file.close()
	}
}

// Cached returns the open file of a handle, or nil. It never blocks. The caller releases the file.
func (f *Folder) Cached(h *Handle, write bool, now time.Duration) *File {
	file := f.files.slot(h.identity()).Load()
	if file != nil && file.handle == *h && (file.writable || !write) && now < time.Duration(file.trusted.Load()) && file.hold() {
		return file
	}
	return nil
}

// OpenFile returns the regular file of a handle, which the caller releases.
func (f *Folder) OpenFile(c *Caller, h *Handle, write bool) (*File, error) {
	if file := f.Cached(h, write, reactor.Clock()); file != nil {
		return file, nil
	}
	n, err := f.Find(c, h)
	if err != nil {
		return nil, err
	}
	defer n.Close()
	if err := c.mayUse(&n.Attributes, write); err != nil {
		return nil, err
	}
	mu := f.lockOf(n.id.inode)
	if err := c.lock(mu); err != nil {
		return nil, err
	}
	file, crowded, err := f.files.get(c, n, write)
	if mu.Unlock(); crowded {
		_ = f.files.sweep(forever, maxOpen-maxOpen/16) // hosts learn of a failure through the verifier
	}
	return file, err
}

// get finds or opens a node's file, while the node's lock is held.
func (t *fileTable) get(c *Caller, n *Node, write bool) (file *File, crowded bool, err error) {
	t.mu.Lock()
	file = t.open[n.id]
	usable := file != nil && (file.writable || !write) && file.hold()
	if t.mu.Unlock(); !usable {
		access := unix.O_RDONLY
		if write {
			access = unix.O_RDWR
		}
		file = &File{folder: n.folder, id: n.id, handle: n.Handle(), writable: write}
		if file.fd, err = n.reopen(access); err != nil {
			return nil, false, err
		}
		file.holders.Store(2)
		t.discard(c, n.id) // it is open only for reading, if at all
		t.mu.Lock()
		t.open[n.id], crowded = file, len(t.open) >= maxOpen
		t.mu.Unlock()
	}
	file.trusted.Store(int64(reactor.Clock() + trustFor))
	t.slot(n.id).Store(file)
	return file, crowded, nil
}
