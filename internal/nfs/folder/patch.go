package folder

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/offheap"
)

// Patch is a run of writes that go straight to the memory of a file in tmpfs. They are one change, which costs
// three system calls however many they are. It never blocks, and keeps other changes to the file waiting.
type Patch struct {
	file   *File
	change nfs.Change
	end    uint64 // of the last write; zero before the first
}

// Begin takes over a hold on a file that is open for writing, unless it reports false. End follows.
func (p *Patch) Begin(file *File) bool {
	mu := file.folder.lockOf(file.id.inode)
	if !file.folder.InMemory || !mu.TryLock() {
		return false
	}
	*p = Patch{file: file}
	if a := &p.change.Before; file.folder.stat(file.fd, a) != nil || withoutSetID(a.Mode) != a.Mode || !isDense(a) {
		p.file = nil
		mu.Unlock()
	}
	return p.file != nil
}

// Of reports whether the patch has begun on a handle's file.
func (p *Patch) Of(h *Handle) bool { return p.file != nil && p.file.handle == *h }

// Write makes one write, or reports false and leaves it to File.Write, as it does with one that would fail.
func (p *Patch) Write(w *Write) bool {
	a := &p.change.Before
	memory := p.file.memory(a, w.Offset, len(w.Data))
	if len(memory) == 0 || w.Caller.mayUse(a, true) != nil || !offheap.Touch(memory) || !offheap.Copy(memory, w.Data) {
		return false
	}
	p.end = w.Offset + uint64(len(w.Data))
	return true
}

// End returns the change, and the outcome of all of its writes.
func (p *Patch) End() (change *nfs.Change, verifier uint64, err error) {
	f := p.file
	if p.end > 0 {
		// Only a system call moves the file's times, and tells those who watch it. Writing a byte over itself
		// faults if another program has just cut it off, and so cannot undo that.
		if _, err = unix.Pwrite(f.fd, f.mapping[p.end-1:p.end], int64(p.end-1)); is(err, unix.EFAULT) {
			err = nil
		}
		_ = f.folder.stat(f.fd, &p.change.After) // a failure leaves no attributes, which is allowed
	}
	f.folder.lockOf(f.id.inode).Unlock()
	f.Release()
	p.file = nil
	return &p.change, f.folder.Verifier(), err
}
