package folder

import (
	"math"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// File is a regular file that is open for I/O, and shared by all callers.
type File struct {
	folder   *Folder
	id       identity
	handle   Handle
	fd       int
	writable bool
	holders  atomic.Int32 // the table and each call; zero once it is closed
	trusted  atomic.Int64 // until this time of reactor.Clock
	dirty    atomic.Bool
	// syncing lets no sync succeed between another's failure and the change of the verifier.
	syncing sync.Mutex

	mapOnce sync.Once
	mapping []byte
}

func (f *File) hold() bool {
	for n := f.holders.Load(); n > 0; n = f.holders.Load() {
		if f.holders.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

// Release ends one call's use. It never blocks.
func (f *File) Release() {
	if f.holders.Add(-1) == 0 {
		go f.close() // which may free a deleted file's space
	}
}

func (f *File) close() {
	if f.mapping != nil {
		_ = unix.Munmap(f.mapping) // fails only if it is already gone
	}
	_ = unix.Close(f.fd) // it has been synced, or deleted
}

// isDense reports whether a file in memory is worth mapping: it is large, and has no holes for that to fill.
func isDense(a *nfs.Attributes) bool { return a.Used > quickSize && a.Used >= a.Size }

// memory returns a range of a dense file, or nil.
func (f *File) memory(a *nfs.Attributes, offset uint64, length int) []byte {
	const maxMapping = 1 << 36
	f.mapOnce.Do(func() { // with room to grow; a failure only costs speed
		access := unix.PROT_READ
		if f.writable {
			access |= unix.PROT_WRITE
		}
		f.mapping, _ = unix.Mmap(f.fd, 0, int(min(4*a.Size+1<<30, maxMapping)), access, unix.MAP_SHARED)
	})
	if size := min(a.Size, uint64(len(f.mapping))); offset >= size || uint64(length) > size-offset {
		return nil
	}
	return f.mapping[offset:][:length]
}

// Write is one of a batch of writes.
type Write struct {
	Caller *Caller
	Offset uint64
	Data   []byte
	Stable bool
	Err    error // the outcome
}

// Write makes a batch of one host's writes as one change, with one sync for those that are stable. It returns
// the verifier under which they were made. Once cancelled is set they no longer start. With NoWait, all get
// ErrWouldBlock or none.
func (f *File) Write(writes []*Write, cancelled *atomic.Bool) (change nfs.Change, verifier uint64) {
	mu := f.folder.lockOf(f.id.inode)
	err := writes[0].Caller.lock(mu)
	if err != nil {
		failAll(writes, err, false)
		return change, 0
	}
	verifier = f.folder.Verifier()
	if err = f.folder.stat(f.fd, &change.Before); cancelled.Load() {
		err = unix.ECANCELED
	}
	stable := false
	for _, w := range writes {
		if w.Err = err; err == nil {
			w.Err = f.write(w, &change.Before)
		}
		stable = stable || w.Stable && w.Err == nil
	}
	f.dirty.Store(true)
	_ = f.folder.stat(f.fd, &change.After) // a failure leaves no attributes, which is allowed
	if mu.Unlock(); stable {
		if after, err := f.sync(); err != nil {
			failAll(writes, err, true)
		} else if after != verifier { // another sync may have been told of this data's loss
			failAll(writes, nfs.TryLater, true)
		}
	}
	return change, verifier
}

func failAll(writes []*Write, err error, onlyStable bool) {
	for _, w := range writes {
		if w.Stable || !onlyStable {
			w.Err = err
		}
	}
}

func (f *File) write(w *Write, a *nfs.Attributes) error {
	if err := w.Caller.mayUse(a, true); err != nil {
		return err
	}
	if w.Offset > math.MaxInt64-uint64(len(w.Data)) {
		return unix.EFBIG
	}
	if err := dropSetID(w.Caller, f.fd, a.Mode); err != nil {
		return err
	}
	for done := 0; done < len(w.Data); {
		n, err := unix.Pwrite(f.fd, w.Data[done:], int64(w.Offset)+int64(done))
		switch {
		case is(err, unix.EINTR):
		case err != nil:
			return err
		case n == 0:
			return unix.EIO
		default:
			done += n
		}
	}
	return nil
}

// sync returns the verifier as of its end.
func (f *File) sync() (uint64, error) {
	f.syncing.Lock()
	defer f.syncing.Unlock()
	f.dirty.Store(false)
	err := f.folder.sync(f.fd)
	return f.folder.Verifier(), err
}

// Commit makes all writes durable, and sets a. They are safe if they were made under the verifier that it returns.
func (f *File) Commit(a *nfs.Attributes) (verifier uint64, err error) {
	if verifier, err = f.sync(); err == nil {
		err = f.folder.stat(f.fd, a)
	}
	return verifier, err
}
