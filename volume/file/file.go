// Package file serves a regular file or a block device as a volume. It never creates, truncates or resizes one.
package file

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/volume"
)

// Options says how to open a file.
type Options struct {
	ReadOnly bool
	// Direct bypasses the page cache for aligned I/O. Block devices always do.
	Direct bool
}

// File is an open, locked file or block device.
type File struct {
	file      *os.File
	fd        int
	direct    *os.File // the same, with O_DIRECT; or nil
	alignment int      // of direct
	device    bool
	geometry  volume.Geometry
	size      atomic.Int64
	resident  *mapping // for a file in tmpfs; or nil
}

// Open opens and locks path: shared if read-only, and otherwise against every other user that locks.
func Open(path string, options Options) (*File, error) {
	f := &File{}
	if err := f.open(path, options); err != nil {
		_ = f.Close()
		return nil, explain(path, err)
	}
	return f, nil
}

func (f *File) open(path string, options Options) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	f.device = info.Mode().Type() == fs.ModeDevice
	if !f.device && !info.Mode().IsRegular() {
		return errNotStorage
	}
	mode, exclusive := os.O_RDWR, 0
	if options.ReadOnly {
		mode = os.O_RDONLY
	}
	if f.device {
		exclusive = unix.O_EXCL
	}
	if f.file, err = os.OpenFile(path, mode|exclusive, 0); err != nil {
		return err
	}
	f.fd = int(f.file.Fd())
	f.geometry = volume.Geometry{ReadOnly: options.ReadOnly, DiscardZeroes: !f.device}
	if err := lock(f.fd, options.ReadOnly); err != nil {
		return err
	}
	if f.device {
		err = f.describeDevice()
	} else {
		err = refuseLoopBacking(info, options.ReadOnly)
	}
	if err != nil {
		return err
	}
	if _, err := f.Refresh(); err != nil {
		return err
	}
	if !f.device && inMemory(f.fd) {
		f.resident = newMapping(f)
	} else if f.device || options.Direct {
		return f.openDirect(mode)
	}
	return nil
}

func (f *File) describeDevice() error {
	var readOnly int
	for request, value := range map[uint]*int{
		unix.BLKSSZGET: &f.geometry.BlockSize, unix.BLKPBSZGET: &f.geometry.PhysicalBlockSize,
		unix.BLKIOOPT: &f.geometry.OptimalIOSize, unix.BLKROGET: &readOnly,
	} {
		n, err := unix.IoctlGetUint32(f.fd, request)
		if err != nil {
			return err
		}
		*value = int(n)
	}
	f.geometry.ReadOnly = f.geometry.ReadOnly || readOnly != 0
	return nil
}

func (f *File) openDirect(mode int) (err error) {
	// Through the descriptor, so that it is the same file whatever has happened to its name.
	if f.direct, err = os.OpenFile(fmt.Sprint("/proc/self/fd/", f.fd), mode|unix.O_DIRECT, 0); err != nil {
		return fmt.Errorf("direct I/O is not possible here: %w", errors.Unwrap(err))
	}
	if f.alignment = f.geometry.BlockSize; !f.device {
		f.alignment = os.Getpagesize()
	}
	return nil
}

// Refresh adopts the size that the file or device has now, and returns it. A smaller size is an error.
func (f *File) Refresh() (int64, error) {
	size, err := unix.Seek(f.fd, 0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	if size < f.Size() {
		return 0, fmt.Errorf("it shrank from %d to %d bytes, and hosts may have data there", f.Size(), size)
	}
	f.size.Store(size)
	return size, nil
}

// Grow implements volume.Grower for a file or device that its owner has already enlarged.
func (f *File) Grow(size int64) error {
	actual, err := f.Refresh()
	if err == nil && actual < size {
		err = fmt.Errorf("it has %d bytes, not %d: enlarge the file or device first", actual, size)
	}
	return err
}

// Size implements volume.Volume.
func (f *File) Size() int64 { return f.size.Load() }

// Geometry implements volume.Describer.
func (f *File) Geometry() volume.Geometry { return f.geometry }

// Descriptor implements volume.Descriptor. A file in tmpfs offers none: its memory is faster.
func (f *File) Descriptor() (fd, alignment int) {
	switch {
	case f.resident != nil:
		return -1, 0
	case f.direct != nil:
		return int(f.direct.Fd()), f.alignment
	}
	return f.fd, 1
}

// Mapped implements volume.Mapper.
func (f *File) Mapped(offset int64, length int) []byte { return f.resident.slice(offset, length) }

func (f *File) handle(p []byte, offset int64) *os.File {
	address := uintptr(unsafe.Pointer(unsafe.SliceData(p)))
	if f.direct != nil && (address|uintptr(offset)|uintptr(len(p)))%uintptr(f.alignment) == 0 {
		return f.direct
	}
	return f.file
}

// ReadAt implements io.ReaderAt.
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	return f.handle(p, offset).ReadAt(p, offset)
}

// WriteAt implements io.WriterAt. It never extends the file.
func (f *File) WriteAt(p []byte, offset int64) (int, error) {
	if int64(len(p)) > f.Size()-offset {
		return 0, unix.ENOSPC
	}
	n, err := f.handle(p, offset).WriteAt(p, offset)
	f.resident.written(offset, int64(n))
	return n, err
}

// Flush implements volume.Volume.
func (f *File) Flush() error { return retryInterrupted(func() error { return unix.Fdatasync(f.fd) }) }

// Discard implements volume.Discarder.
func (f *File) Discard(offset, length int64) error {
	if !f.device {
		return volume.WriteZeroes(f, offset, length, true)
	}
	span := [2]int64{offset, length}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(f.fd), unix.BLKDISCARD, uintptr(unsafe.Pointer(&span)))
	if errno != 0 && errno != unix.EOPNOTSUPP {
		return errno
	}
	return nil
}

// WriteZeroes implements volume.Zeroer.
func (f *File) WriteZeroes(offset, length int64, deallocate bool) error {
	allocate := func(mode uint32) error {
		return retryInterrupted(func() error { return unix.Fallocate(f.fd, mode|unix.FALLOC_FL_KEEP_SIZE, offset, length) })
	}
	if length == 0 {
		return nil
	}
	if deallocate {
		f.resident.punched(offset, length)
		if err := allocate(unix.FALLOC_FL_PUNCH_HOLE); !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	return allocate(unix.FALLOC_FL_ZERO_RANGE)
}

// Extent implements volume.ExtentReporter.
func (f *File) Extent(offset int64) (length int64, hole bool, err error) {
	size := f.Size()
	if f.device {
		return size - offset, false, nil
	}
	next, err := unix.Seek(f.fd, offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return size - offset, true, nil
	}
	if hole = next > offset; err == nil && !hole {
		next, err = unix.Seek(f.fd, offset, unix.SEEK_HOLE)
	}
	return max(min(next, size)-offset, 1), hole, err
}

// Close releases the file and its lock. It does not flush.
func (f *File) Close() error {
	f.resident.close()
	if f.direct != nil {
		_ = f.direct.Close()
	}
	if f.file == nil {
		return nil
	}
	return f.file.Close()
}

func retryInterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
