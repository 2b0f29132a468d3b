package folder

import (
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

// Permission bits, as in a mode.
const (
	mayExecute = 1 << iota
	mayWrite
	mayRead
)

// Caller is who asks, and on what terms.
type Caller struct {
	oncrpc.Credential
	ReadOnly bool
	// NoWait makes a call that might take long fail with ErrWouldBlock.
	NoWait bool
}

// Squash makes root, and root's group, nobody. So it does with the id -1, which system calls take as "unchanged".
func (c *Caller) Squash(trustRoot bool) {
	squash := func(id *uint32) {
		if *id == 0 && !trustRoot || *id == 1<<32-1 {
			*id = oncrpc.Nobody
		}
	}
	squash(&c.User)
	squash(&c.Group)
	for i := range c.GroupCount {
		squash(&c.Groups[i])
	}
}

func (c *Caller) isRoot() bool                { return c.User == 0 }
func (c *Caller) owns(a *nfs.Attributes) bool { return c.isRoot() || c.User == a.User }

func (c *Caller) may(a *nfs.Attributes, rights uint32) bool {
	granted := a.Mode
	switch {
	case c.isRoot():
		return rights&mayExecute == 0 || a.Type == nfs.Directory || a.Mode&0o111 != 0
	case c.User == a.User:
		granted >>= 6
	case c.InGroup(a.Group):
		granted >>= 3
	}
	return granted&rights == rights
}

// mayUse checks access to a file's data. The server cannot tell when a file was opened, so its owner always
// may, and whoever may execute it may read it (RFC 1813, section 4.4).
func (c *Caller) mayUse(a *nfs.Attributes, write bool) error {
	switch {
	case write && c.ReadOnly:
		return unix.EROFS
	case a.Type == nfs.Directory:
		return unix.EISDIR
	case a.Type != nfs.Regular:
		return unix.EINVAL
	case c.owns(a), write && c.may(a, mayWrite), !write && (c.may(a, mayRead) || c.may(a, mayExecute)):
		return nil
	}
	return unix.EACCES
}

// Rights returns what ACCESS answers.
func (c *Caller) Rights(a *nfs.Attributes) (rights uint32) {
	run, change, needed := uint32(nfs.MayExecute), uint32(nfs.MayModify|nfs.MayExtend), uint32(mayWrite)
	if a.Type == nfs.Directory {
		run, change, needed = nfs.MayLookup, change|nfs.MayDelete, mayWrite|mayExecute
	}
	if c.may(a, mayRead) {
		rights |= nfs.MayRead
	}
	if c.may(a, mayExecute) {
		rights |= run
	}
	// Writing to a device or a pipe happens on the host, and changes nothing here.
	if c.may(a, needed) && (!c.ReadOnly || a.Type > nfs.Directory) {
		rights |= change
	}
	return rights
}

func (c *Caller) lock(mu *sync.Mutex) error {
	if !c.NoWait {
		mu.Lock()
	} else if !mu.TryLock() {
		return ErrWouldBlock
	}
	return nil
}

// asCaller runs create so that what it makes in dir is the caller's from the start. A server that is not root
// can make files only for its own user, and for root if that is trusted.
func (f *Folder) asCaller(c *Caller, dir *nfs.Attributes, create func() error) error {
	switch {
	case f.user != 0 && c.User != f.user && !c.isRoot():
		return unix.EPERM
	case f.user != 0, c.isRoot() && c.Group == f.group:
		return create()
	}
	// These system calls change only this thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if c.Group != dir.Group && c.InGroup(dir.Group) {
		if own, err := unix.Getgroups(); err == nil && !slices.Contains(own, int(dir.Group)) && unix.Setgroups([]int{int(dir.Group)}) == nil {
			defer func() { _ = unix.Setgroups(own) }() // it has just worked
		}
	}
	group, _ := unix.SetfsgidRetGid(int(c.Group))
	user, _ := unix.SetfsuidRetUid(int(c.User))
	defer func() { _, _ = unix.Setfsuid(user), unix.Setfsgid(group) }() // they report no failure
	// The id -1 changes nothing, and so shows whether the change took.
	nowGroup, _ := unix.SetfsgidRetGid(-1)
	nowUser, _ := unix.SetfsuidRetUid(-1)
	if uint32(nowUser) != c.User || uint32(nowGroup) != c.Group {
		return unix.EPERM
	}
	return create()
}
