package folder

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// victim returns an entry that the caller may remove, move or replace.
func (n *Node) victim(c *Caller, name string) (*Node, error) {
	if err := n.enter(c, name, mayWrite|mayExecute); err != nil {
		return nil, err
	}
	if isDots(name) {
		return nil, unix.EINVAL
	}
	fd, err := openBeneath(n.fd, name, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	child, err := n.folder.newNode(fd, n.id.inode)
	switch {
	case err != nil:
		return nil, err
	case n.Attributes.Mode&unix.S_ISVTX != 0 && !c.owns(&n.Attributes) && !c.owns(&child.Attributes):
		err = unix.EPERM
	case c.NoWait && child.Attributes.Used > quickSize:
		err = ErrWouldBlock
	default:
		return child, nil
	}
	child.Close()
	return nil, err
}

// unlinked makes a node's handle stale at once if that was its last name.
func (n *Node) unlinked(c *Caller) {
	if is(n.refresh(), unix.ESTALE) {
		n.folder.places.markMissing(n.id, forever)
		n.folder.files.discard(c, n.id)
	}
}

// Remove removes an entry: an empty folder, or anything else.
func (n *Node) Remove(c *Caller, name string, isFolder bool) (nfs.Change, error) {
	var child *Node
	defer func() { child.Close() }() // which frees the file's space, so not under the lock
	changes, err := n.change(c, nil, func() (err error) {
		if child, err = n.victim(c, name); err != nil {
			return err
		}
		flags := 0
		if isFolder {
			flags = unix.AT_REMOVEDIR
		}
		if err = unix.Unlinkat(n.fd, name, flags); err == nil {
			child.unlinked(c)
		}
		return err
	})
	return changes[0], err
}

// holdSearches keeps searches from running until moving.RUnlock.
func (f *Folder) holdSearches(c *Caller) error {
	if !c.NoWait {
		f.moving.RLock()
	} else if !f.moving.TryRLock() {
		return ErrWouldBlock
	}
	return nil
}

// Rename moves an entry to a folder, and returns the changes of both.
func (n *Node) Rename(c *Caller, name string, to *Node, newName string) (changes [2]nfs.Change, err error) {
	if err := n.folder.holdSearches(c); err != nil {
		return changes, err
	}
	defer n.folder.moving.RUnlock()
	var moved, replaced *Node
	defer func() { moved.Close(); replaced.Close() }()
	return n.change(c, to, func() (err error) {
		if moved, err = n.victim(c, name); err != nil {
			return err
		}
		if replaced, err = to.victim(c, newName); err != nil && !is(err, unix.ENOENT) {
			return err
		}
		if moved.isFolder() && to.id != n.id && !c.may(&moved.Attributes, mayWrite) { // its ".." changes
			return unix.EACCES
		}
		if err = unix.Renameat(n.fd, name, to.fd, newName); err != nil {
			return err
		}
		if to.note(moved, newName); replaced != nil {
			replaced.unlinked(c)
		}
		return nil
	})
}

// Link gives the file another name, in dir, and returns the change of that.
func (n *Node) Link(c *Caller, dir *Node, name string) (nfs.Change, error) {
	if err := n.folder.holdSearches(c); err != nil {
		return nfs.Change{}, err
	}
	defer n.folder.moving.RUnlock()
	changes, err := dir.change(c, nil, func() error {
		a := &n.Attributes
		switch err := dir.enter(c, name, mayWrite|mayExecute); {
		case err != nil:
			return err
		case isDots(name):
			return unix.EEXIST
		// Linux's protected_hardlinks: nobody pins a file that is not theirs to change.
		case !c.owns(a) && (a.Type != nfs.Regular || withoutSetID(a.Mode) != a.Mode || !c.may(a, mayRead|mayWrite)):
			return unix.EPERM
		}
		err := unix.Linkat(unix.AT_FDCWD, procPath(n.fd), dir.fd, name, unix.AT_SYMLINK_FOLLOW)
		if err == nil {
			dir.note(n, name)
			_ = n.refresh() // a failure leaves no attributes, which is allowed
		}
		return err
	})
	if err == nil && n.Attributes.Type == nfs.Regular {
		err = n.sync()
	}
	return changes[0], err
}
