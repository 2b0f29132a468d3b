package folder

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// Node is a file that has just been found inside the export, for the length of one call.
type Node struct {
	// Attributes is as of the last look.
	Attributes nfs.Attributes

	folder *Folder
	fd     int // O_PATH, so that a device or a pipe is never opened
	id     identity
	parent uint64
}

var errElsewhere = errors.New("the file is not where it was")

// Find returns the file of a handle, or nfs.Stale. The caller closes it.
func (f *Folder) Find(c *Caller, h *Handle) (*Node, error) {
	id, err := f.verify(h)
	if err != nil {
		return nil, err
	}
	n, err := f.revisit(id)
	switch {
	case !errors.Is(err, errElsewhere):
		return n, err
	case f.places.isMissing(id):
		return nil, nfs.Stale
	case c.NoWait:
		return nil, ErrWouldBlock
	}
	return f.search(id)
}

// revisit opens a file where it was last seen.
func (f *Folder) revisit(id identity) (*Node, error) {
	if id == f.rootID {
		n := &Node{folder: f, fd: f.root, id: id, parent: id.inode}
		return n, n.refresh()
	}
	n, err := f.visit(id.inode)
	if err == nil && n.id != id {
		n.Close()
		return nil, nfs.Stale // the inode has been reused
	}
	return n, err
}

// visit opens whatever has an inode number, where that was last seen.
func (f *Folder) visit(inode uint64) (*Node, error) {
	names, parent, known := f.places.path(inode, f.rootID.inode)
	if !known {
		return nil, errElsewhere
	}
	fd, err := f.openPath(names, unix.O_PATH)
	if err != nil {
		return nil, asElsewhere(err)
	}
	n, err := f.newNode(fd, parent)
	if err == nil && n.id.inode != inode {
		n.Close()
		return nil, errElsewhere
	}
	return n, asElsewhere(err)
}

// asElsewhere tells a path that leads nowhere from a failure to look, which must not make a handle stale.
func asElsewhere(err error) error {
	if is(err, unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EXDEV, unix.EACCES, unix.ESTALE) {
		return errElsewhere
	}
	return err
}

// openPath opens a path of any length from the root.
func (f *Folder) openPath(names []string, flags int) (int, error) {
	const step = nfs.MaxPath / (nfs.MaxName + 1)
	if len(names) == 0 {
		return openBeneath(f.root, ".", flags, 0)
	}
	dir := f.root
	if last := len(names) - step; last > 0 {
		var err error
		if dir, err = f.openPath(names[:last], unix.O_PATH); err != nil {
			return -1, err
		}
		defer unix.Close(dir)
		names = names[last:]
	}
	return openBeneath(dir, strings.Join(names, "/"), flags, 0)
}

// newNode takes over fd, also when it fails.
func (f *Folder) newNode(fd int, parent uint64) (*Node, error) {
	n := &Node{folder: f, fd: fd, parent: parent}
	err := n.refresh()
	if err == nil {
		n.id.inode = n.Attributes.FileID
		n.id.generation, err = f.generation(fd, "")
	}
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Close releases the node. It does nothing for nil.
func (n *Node) Close() {
	if n != nil && n.fd != n.folder.root {
		_ = unix.Close(n.fd)
	}
}

// Handle returns the node's handle.
func (n *Node) Handle() Handle { return n.folder.handleOf(n.id) }

func (n *Node) refresh() error { return n.folder.stat(n.fd, &n.Attributes) }

func (n *Node) isFolder() bool { return n.Attributes.Type == nfs.Directory }

// stat fails for a file that has been deleted, and then leaves no attributes.
func (f *Folder) stat(fd int, a *nfs.Attributes) error {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	if err == nil {
		err = f.convert(&st, a)
	}
	if err != nil {
		a.Type = 0
	}
	return err
}

var types = [16]nfs.Type{
	unix.DT_REG: nfs.Regular, unix.DT_DIR: nfs.Directory, unix.DT_BLK: nfs.BlockDevice, unix.DT_CHR: nfs.CharDevice,
	unix.DT_LNK: nfs.SymbolicLink, unix.DT_SOCK: nfs.Socket, unix.DT_FIFO: nfs.Pipe,
}

func (f *Folder) convert(st *unix.Stat_t, a *nfs.Attributes) error {
	kind := types[st.Mode>>12&15]
	switch {
	case st.Nlink == 0:
		return unix.ESTALE
	case st.Dev != f.device && kind == nfs.Directory: // a subvolume, whose inode numbers repeat ours
		return unix.EXDEV
	}
	*a = nfs.Attributes{
		Type: kind, Mode: st.Mode & 0o7777, Links: uint32(st.Nlink), User: st.Uid, Group: st.Gid,
		Size: uint64(st.Size), Used: uint64(st.Blocks) * 512, Major: unix.Major(st.Rdev), Minor: unix.Minor(st.Rdev),
		FileSystem: uint64(f.tag), FileID: st.Ino,
		Accessed: nfs.TimeOf(st.Atim.Unix()), Modified: nfs.TimeOf(st.Mtim.Unix()), Changed: nfs.TimeOf(st.Ctim.Unix()),
	}
	return nil
}

func checkName(name string) error {
	switch {
	case len(name) > nfs.MaxName:
		return unix.ENAMETOOLONG
	case name == "" || strings.ContainsAny(name, "/\x00"):
		return unix.EACCES
	}
	return nil
}

func isDots(name string) bool { return name == "." || name == ".." }

// enter checks that the caller may use a name in this folder.
func (n *Node) enter(c *Caller, name string, rights uint32) error {
	switch {
	case !n.isFolder():
		return unix.ENOTDIR
	case rights&mayWrite != 0 && c.ReadOnly:
		return unix.EROFS
	case !c.may(&n.Attributes, rights):
		return unix.EACCES
	}
	return checkName(name)
}

// Lookup returns a folder's entry. The root is its own parent.
func (n *Node) Lookup(c *Caller, name string) (*Node, error) {
	if err := n.enter(c, name, mayExecute); err != nil {
		return nil, err
	}
	if !isDots(name) {
		return n.child(name)
	}
	inode := n.id.inode
	if name == ".." {
		inode = n.parent
	}
	found, err := n.folder.visit(inode)
	if errors.Is(err, errElsewhere) { // it has moved just now
		err = nfs.TryLater
	}
	return found, err
}

// child opens an entry other than the dots, and remembers its place.
func (n *Node) child(name string) (*Node, error) {
	fd, err := openBeneath(n.fd, name, unix.O_PATH, 0)
	var child *Node
	if err == nil {
		child, err = n.adopt(fd, name)
	}
	switch {
	case is(err, unix.EXDEV): // another file system is mounted there
		err = unix.EACCES
	case is(err, unix.ESTALE):
		err = unix.ENOENT
	}
	return child, err
}

func (n *Node) adopt(fd int, name string) (*Node, error) {
	child, err := n.folder.newNode(fd, n.id.inode)
	if err == nil {
		n.note(child, name)
	}
	return child, err
}

func (n *Node) note(child *Node, name string) {
	n.folder.places.note(child.id.inode, place{n.id.inode, name}, child.isFolder(), false)
}

// ReadLink puts a symbolic link's text in p.
func (n *Node) ReadLink(p []byte) (int, error) {
	if n.Attributes.Type != nfs.SymbolicLink {
		return 0, unix.EINVAL
	}
	return unix.Readlinkat(n.fd, "", p)
}

// Space describes the file system.
func (n *Node) Space() (system unix.Statfs_t, err error) {
	err = unix.Fstatfs(n.fd, &system)
	return system, err
}

// sync makes the node's metadata durable. What cannot be opened is synced with its whole file system.
func (n *Node) sync() error {
	f := n.folder
	if f.InMemory {
		return nil
	}
	if n.isFolder() || n.Attributes.Type == nfs.Regular {
		if fd, err := unix.Open(procPath(n.fd), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			defer unix.Close(fd)
			return f.sync(fd)
		}
	}
	return unix.Syncfs(f.root)
}
