package folder

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// View is one look at an open file, which reads that arrive together can share.
type View struct {
	Attributes nfs.Attributes

	file    *File
	lending bool // it keeps this server from truncating the file
}

// Look takes over a hold on the file, also if it fails. With NoWait it looks only where that cannot block.
// Close follows in any case.
func (v *View) Look(c *Caller, file *File) error {
	f := file.folder
	*v = View{file: file, lending: f.InMemory && c.NoWait && f.shrinkLockOf(file.id.inode).TryRLock()}
	if c.NoWait && !f.local {
		return ErrWouldBlock
	}
	return f.stat(file.fd, &v.Attributes)
}

func (f *Folder) shrinkLockOf(inode uint64) *sync.RWMutex {
	return &f.shrinking[inode%uint64(len(f.shrinking))]
}

// Close releases the file, and ends all loans.
func (v *View) Close() {
	if v.lending {
		v.file.folder.shrinkLockOf(v.file.id.inode).RUnlock()
	}
	v.file.Release()
	v.file = nil
}

// Covers reports whether a range of a handle's file lies within the size that was seen.
func (v *View) Covers(h *Handle, offset uint64, length int) bool {
	a := &v.Attributes
	return v.file.handle == *h && a.Type != 0 && offset < a.Size && uint64(length) <= a.Size-offset
}

// Borrow returns the file's own memory until Close, or nil. If another program truncates the file, touching the memory faults.
func (v *View) Borrow(c *Caller, offset uint64, length int) []byte {
	if a := &v.Attributes; v.lending && isDense(a) && c.mayUse(a, false) == nil {
		return v.file.memory(a, offset, length)
	}
	return nil
}

// Prepare checks a read for the caller to make itself, and returns a view of its own, the descriptor and how many
// bytes there are. If that is none, there is no view to close.
func (v *View) Prepare(c *Caller, offset uint64, length int) (own View, fd, n int) {
	if a := &v.Attributes; c.mayUse(a, false) == nil && offset < a.Size && length > 0 && v.file.hold() {
		return View{Attributes: *a, file: v.file}, v.file.fd, int(min(uint64(length), a.Size-offset))
	}
	return View{}, -1, 0
}

// Read fills p, unless the file ends first. With NoWait it reads only what is in memory.
func (v *View) Read(c *Caller, p []byte, offset uint64) (n int, end bool, err error) {
	size, flags := v.Attributes.Size, 0
	if c.NoWait && !v.file.folder.InMemory {
		flags = unix.RWF_NOWAIT
	}
	if err = c.mayUse(&v.Attributes, false); err != nil || offset >= size {
		return 0, true, err
	}
	for p = p[:min(uint64(len(p)), size-offset)]; n < len(p); {
		got, errno := readAt(v.file.fd, p[n:], offset+uint64(n), flags)
		switch {
		case flags != 0 && (errno != 0 || got == 0):
			return 0, false, ErrWouldBlock
		case errno == unix.EINTR:
		case errno != 0:
			return 0, false, errno
		case got == 0:
			return n, true, nil
		default:
			n += got
		}
	}
	return n, offset+uint64(n) == size, nil
}

// readAt is preadv2 without the allocation of unix.Preadv2.
func readAt(fd int, p []byte, offset uint64, flags int) (int, unix.Errno) {
	vector := unix.Iovec{Base: &p[0]}
	vector.SetLen(len(p))
	n, _, errno := unix.Syscall6(unix.SYS_PREADV2, uintptr(fd), uintptr(unsafe.Pointer(&vector)), 1, uintptr(offset), uintptr(offset>>32), uintptr(flags))
	return int(n), errno
}
