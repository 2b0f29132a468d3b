// Package folder is an exported folder as NFS sees it: handles, permissions, and changes that are durable
// when they return. It needs no privilege, and so cannot open a file by its inode: it remembers where it saw
// each one, and searches when that fails. Every path is opened from the root, by the kernel's own rule that it
// stays beneath it and passes no symbolic link or mount point.
//
// Methods are safe for concurrent use. They block, unless the caller says NoWait.
package folder

import (
	"crypto/cipher"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// ErrWouldBlock tells a NoWait caller to try again where it may wait. Nothing has been changed.
var ErrWouldBlock = errors.New("the call would block")

// Folder is one export.
type Folder struct {
	// InMemory says that no call waits for a disk. Only then may NoWait callers use more than Cached and a View.
	InMemory bool

	root        int
	rootID      identity
	device      uint64
	local       bool    // fstat of an open file never waits
	handleFlags uintptr // of name_to_handle_at
	numbered    bool    // the file system tells the lives of an inode apart
	user, group uint32
	tag         Tag
	signer      cipher.Block
	verifier    atomic.Uint64

	places places
	// moving is read-held while a name is added for an existing file, and held by a search, which could miss it.
	moving sync.RWMutex
	// changing makes a change and the attributes around it atomic, among this server's callers.
	changing [256]sync.Mutex
	// shrinking is read-held while a file's memory is lent, and held to truncate a file that is large enough for that.
	shrinking [256]sync.RWMutex
	files     fileTable
}

// Open opens the folder at path as the export name. Handles are valid for as long as all three stay the same.
func Open(path, name string, key []byte) (*Folder, error) {
	root, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	f := &Folder{root: root, user: uint32(os.Geteuid()), group: uint32(os.Getegid()), tag: TagOf(name)}
	if err := f.examine(); err != nil {
		return nil, errors.Join(err, unix.Close(root))
	}
	f.signer = newSigner(key, name, f.rootID)
	f.verifier.Store(rand.Uint64())
	f.files.start()
	return f, nil
}

func (f *Folder) examine() error {
	var st unix.Stat_t
	var system unix.Statfs_t
	if err := errors.Join(unix.Fstat(f.root, &st), unix.Fstatfs(f.root, &system)); err != nil {
		return err
	}
	switch uint32(system.Type) {
	case unix.TMPFS_MAGIC:
		f.InMemory, f.local = true, true
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC:
		f.local = true
	case unix.OVERLAYFS_SUPER_MAGIC: // where a file is born anew when it is first written
		f.handleFlags = atHandleFID
	}
	_, err := f.kernelGeneration(f.root, "")
	f.numbered, f.device, f.rootID.inode = err == nil, st.Dev, st.Ino
	if f.rootID.generation, err = f.generation(f.root, ""); err != nil {
		return err
	}
	fd, err := openBeneath(f.root, ".", unix.O_PATH, 0)
	if err != nil {
		return fmt.Errorf("openat2, of Linux 5.6 and later, is needed to keep hosts inside it: %w", err)
	}
	defer unix.Close(fd)
	if err := unix.Stat(procPath(fd), &st); err != nil {
		return fmt.Errorf("/proc must be mounted: %w", err)
	}
	return f.places.init()
}

// Close makes all writes durable. No other call may be under way, but a View may be open.
func (f *Folder) Close() error {
	err := f.files.stop()
	f.places.free()
	return errors.Join(err, unix.Close(f.root))
}

// Verifier changes whenever data that was written but not committed may have been lost.
func (f *Folder) Verifier() uint64 { return f.verifier.Load() }

// sync makes an open file durable.
func (f *Folder) sync(fd int) error {
	if f.InMemory {
		return nil
	}
	err := fsync(fd)
	if err != nil {
		f.verifier.Add(1)
	}
	return err
}

// fsync is a variable so that tests can make it fail.
var fsync = unix.Fsync

func (f *Folder) lockOf(inode uint64) *sync.Mutex { return &f.changing[inode%uint64(len(f.changing))] }

func openBeneath(dir int, path string, flags int, mode uint32) (int, error) {
	return unix.Openat2(dir, path, &unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC | unix.O_NOFOLLOW), Mode: uint64(mode),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
}

// procPath names the very file that a descriptor refers to, even if that is a symbolic link.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// is compares an error of a system call, which is never wrapped, without the cost of errors.Is.
func is(err error, errnos ...unix.Errno) bool {
	errno, ok := err.(unix.Errno) //nolint:errorlint // see above
	for _, wanted := range errnos {
		if ok && errno == wanted {
			return true
		}
	}
	return false
}
