package file

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

var (
	errLocked     = errors.New("another program, or another volume, has it locked: stop that one first")
	errNotStorage = errors.New("it is not a regular file or a block device")
)

// lock takes both kinds of advisory lock, since programs differ: QEMU uses ranges, flock(1) whole files.
func lock(fd int, shared bool) error {
	whole, ranged := unix.LOCK_EX, int16(unix.F_WRLCK)
	if shared {
		whole, ranged = unix.LOCK_SH, unix.F_RDLCK
	}
	err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: ranged})
	var system unix.Statfs_t
	// NFS and SMB implement flock as a range lock, which would conflict with the one above.
	if err == nil && unix.Fstatfs(fd, &system) == nil &&
		!slices.Contains([]uint32{unix.NFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC}, uint32(system.Type)) {
		err = unix.Flock(fd, whole|unix.LOCK_NB)
	}
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return errLocked
	}
	return err
}

// refuseLoopBacking finds a mounted image, on which the kernel holds no lock.
func refuseLoopBacking(info fs.FileInfo, readOnly bool) error {
	backings, _ := filepath.Glob("/sys/block/loop*/loop/backing_file") // the pattern is valid
	for _, backing := range backings {
		name, _ := os.ReadFile(backing) // a device may have been detached since
		other, err := os.Stat(strings.TrimSuffix(string(name), "\n"))
		if err != nil || !os.SameFile(info, other) {
			continue
		}
		device := filepath.Dir(filepath.Dir(backing))
		if flag, _ := os.ReadFile(filepath.Join(device, "ro")); !readOnly || string(flag) != "1\n" {
			return fmt.Errorf("it is attached to /dev/%s: unmount and detach it first", filepath.Base(device))
		}
	}
	return nil
}

// OpenError is a failure to open a file. Its text includes the remedy.
type OpenError struct {
	Path   string
	Err    error
	remedy string
}

func (e *OpenError) Error() string {
	return fmt.Sprintf("cannot use %q: %v%s", e.Path, e.Err, e.remedy)
}
func (e *OpenError) Unwrap() error { return e.Err }

func explain(path string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	e := &OpenError{Path: path, Err: err}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		e.remedy = ": check the name, or create it first, as with truncate -s 1G"
	case errors.Is(err, unix.EBUSY):
		e.remedy = ": it is mounted or in use; unmount or release it first"
	case errors.Is(err, fs.ErrPermission), errors.Is(err, unix.EROFS):
		e.remedy = ": give this user access, or use it read-only"
	}
	return e
}
