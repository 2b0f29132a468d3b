package folder

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// quickSize is the largest file that a NoWait caller may free.
const quickSize = 1 << 20

// Set changes attributes. If guard is not nil, it must be the time of the file's last change.
func (n *Node) Set(c *Caller, s nfs.Settings, guard *nfs.Time) (change nfs.Change, err error) {
	change.After = n.Attributes
	if c.ReadOnly {
		return change, unix.EROFS
	}
	mu := n.folder.lockOf(n.id.inode)
	if err := c.lock(mu); err != nil {
		return change, err
	}
	err = n.refresh()
	if change.Before = n.Attributes; err == nil && guard != nil && *guard != n.Attributes.Changed {
		err = nfs.NotSync
	}
	if err == nil {
		err = c.maySet(&n.Attributes, &s)
	}
	if err == nil {
		err = n.apply(c, &s)
	}
	change.After = n.Attributes
	if mu.Unlock(); err == nil {
		err = n.sync()
	}
	return change, err
}

// maySet checks all settings before any is applied, and drops those that change nothing.
func (c *Caller) maySet(a *nfs.Attributes, s *nfs.Settings) error {
	s.SetUser = s.SetUser && s.User != a.User && s.User != math.MaxUint32
	s.SetGroup = s.SetGroup && s.Group != a.Group && s.Group != math.MaxUint32
	s.SetMode = s.SetMode && a.Type != nfs.SymbolicLink
	if s.SetMode && !c.owns(a) && s.Mode == withoutSetID(a.Mode) && c.may(a, mayWrite) {
		s.SetMode = s.Mode != a.Mode // a host drops these bits itself when it writes
	} else if s.SetMode && !c.owns(a) {
		return unix.EPERM
	}
	if !c.isRoot() && (s.SetUser || s.SetGroup && (!c.owns(a) || !c.InGroup(s.Group))) {
		return unix.EPERM
	}
	if !c.isRoot() && !s.SetGroup && !c.InGroup(a.Group) && a.Type != nfs.Directory {
		s.Mode &^= unix.S_ISGID
	}
	for _, t := range s.Times {
		switch {
		case t.How == nfs.ClientTime && t.Nanoseconds >= 1e9:
			return unix.EINVAL
		case t.How == nfs.ClientTime && !c.owns(a):
			return unix.EPERM
		case t.How == nfs.ServerTime && !c.owns(a) && !c.may(a, mayWrite):
			return unix.EACCES
		}
	}
	switch {
	case !s.SetSize:
		return nil
	case s.Size > math.MaxInt64:
		return unix.EFBIG
	case c.NoWait && a.Used > quickSize:
		return ErrWouldBlock
	}
	return c.mayUse(a, true)
}

// withoutSetID returns a mode as it is after anyone but root has changed the file's data.
func withoutSetID(mode uint32) uint32 {
	if mode&unix.S_IXGRP != 0 {
		mode &^= unix.S_ISGID
	}
	return mode &^ unix.S_ISUID
}

// dropSetID does what the kernel leaves undone when the server is root.
func dropSetID(c *Caller, fd int, mode uint32) error {
	if safe := withoutSetID(mode); safe != mode && !c.isRoot() {
		if err := unix.Fchmod(fd, safe); !is(err, unix.EPERM) { // then the server is not root
			return err
		}
	}
	return nil
}

// apply makes checked settings, and refreshes the attributes.
func (n *Node) apply(c *Caller, s *nfs.Settings) (err error) {
	if s.SetSize {
		err = n.truncate(c, int64(s.Size))
	}
	if err == nil && (s.SetUser || s.SetGroup) {
		user, group := -1, -1
		if s.SetUser {
			user = int(s.User)
		}
		if s.SetGroup {
			group = int(s.Group)
		}
		err = unix.Fchownat(n.fd, "", user, group, unix.AT_EMPTY_PATH)
	}
	if err == nil && s.SetMode {
		err = unix.Chmod(procPath(n.fd), s.Mode)
	}
	if err == nil && s.Times != [2]nfs.TimeSetting{} {
		var times [2]unix.Timespec
		for i, t := range s.Times {
			times[i] = [...]unix.Timespec{
				nfs.KeepTime: {Nsec: unix.UTIME_OMIT}, nfs.ServerTime: {Nsec: unix.UTIME_NOW},
				nfs.ClientTime: unix.NsecToTimespec(int64(t.Seconds)*1e9 + int64(t.Nanoseconds)),
			}[t.How]
		}
		err = unix.UtimesNanoAt(unix.AT_FDCWD, procPath(n.fd), times[:], 0)
	}
	_ = n.refresh() // a failure leaves no attributes, which is allowed
	return err
}

func (n *Node) truncate(c *Caller, size int64) error {
	fd, err := n.reopen(unix.O_RDWR)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := dropSetID(c, fd, n.Attributes.Mode); err != nil {
		return err
	}
	if n.Attributes.Used > quickSize {
		mu := n.folder.shrinkLockOf(n.id.inode)
		mu.Lock()
		defer mu.Unlock()
	}
	return unix.Ftruncate(fd, size)
}

// reopen opens a regular file for I/O, while its lock is held. An unprivileged server lends itself the right for
// a moment, since a host may create a read-only file and then fill it.
func (n *Node) reopen(access int) (int, error) {
	path, flags, a := procPath(n.fd), access|unix.O_CLOEXEC|unix.O_NONBLOCK, &n.Attributes
	fd, err := unix.Open(path, flags, 0)
	if is(err, unix.EACCES) && n.refresh() == nil && a.User == n.folder.user && unix.Chmod(path, a.Mode|0o600) == nil {
		fd, err = unix.Open(path, flags, 0)
		_ = unix.Chmod(path, a.Mode) // it has just worked
	}
	return fd, err
}
