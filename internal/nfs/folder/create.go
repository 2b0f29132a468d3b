package folder

import (
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// Blueprint describes a new file of any type.
type Blueprint struct {
	Type     nfs.Type
	Settings nfs.Settings
	// How and, for nfs.Exclusive, Verifier are those of a regular file.
	How      uint32
	Verifier uint64
	Target   string // of a symbolic link
	Device   uint64
}

// exclusiveTimes is where an exclusive create keeps its verifier until the host sets real times. The top bits are
// dropped, for file systems whose times end in 2038.
func (b *Blueprint) exclusiveTimes() (accessed, modified nfs.Time) {
	return nfs.Time{Seconds: uint32(b.Verifier>>32) &^ (1 << 31)}, nfs.Time{Seconds: uint32(b.Verifier) &^ (1 << 31)}
}

// change runs a change to the entries of a folder, or of two, with their attributes from just before and after.
// If it succeeds, it is durable.
func (n *Node) change(c *Caller, other *Node, do func() error) (changes [2]nfs.Change, err error) {
	dirs := []*Node{n}
	if other != nil {
		dirs = append(dirs, other)
	}
	if err := n.whileLocked(c, dirs, func() error {
		for i, dir := range dirs {
			if err := dir.refresh(); err != nil {
				return err
			}
			changes[i].Before = dir.Attributes
		}
		err := do()
		for i, dir := range dirs {
			_ = dir.refresh() // a failure leaves no attributes, which is allowed
			changes[i].After = dir.Attributes
		}
		return err
	}); err != nil {
		return changes, err
	}
	if err = n.sync(); err == nil && other != nil && other.id != n.id {
		err = other.sync()
	}
	return changes, err
}

// whileLocked takes the locks of one or two nodes, in a fixed order.
func (n *Node) whileLocked(c *Caller, nodes []*Node, do func() error) error {
	stripes := uint64(len(n.folder.changing))
	a, b := nodes[0].id.inode%stripes, nodes[len(nodes)-1].id.inode%stripes
	for i, stripe := range [2]uint64{min(a, b), max(a, b)} {
		if mu := n.folder.lockOf(stripe); i == 0 || a != b {
			if err := c.lock(mu); err != nil {
				return err
			}
			defer mu.Unlock()
		}
	}
	return do()
}

// Make creates an entry, and returns its node, which the caller closes.
func (n *Node) Make(c *Caller, name string, b *Blueprint) (child *Node, _ nfs.Change, err error) {
	existed := false
	changes, err := n.change(c, nil, func() (err error) {
		child, err = n.make(c, name, b)
		if existed = is(err, unix.EEXIST) && b.Type == nfs.Regular && b.How != nfs.Guarded && !isDots(name); existed {
			child, err = n.child(name)
		}
		return err
	})
	switch {
	case err != nil:
	case existed:
		err = child.reuse(c, b)
	case b.Type == nfs.Regular || b.Type == nfs.Directory: // the others are durable with their folder
		err = child.sync()
	}
	if err != nil {
		child.Close()
		return nil, changes[0], err
	}
	return child, changes[0], nil
}

// reuse answers a create that found its name taken.
func (n *Node) reuse(c *Caller, b *Blueprint) error {
	a := &n.Attributes
	accessed, modified := b.exclusiveTimes()
	switch {
	case a.Type != nfs.Regular, b.How == nfs.Exclusive && (a.Accessed != accessed || a.Modified != modified || a.Size != 0):
		return unix.EEXIST
	case b.How == nfs.Exclusive:
		return n.sync()
	case b.Settings.SetSize:
		_, err := n.Set(c, nfs.Settings{SetSize: true, Size: b.Settings.Size}, nil)
		return err
	}
	return nil
}

func (n *Node) make(c *Caller, name string, b *Blueprint) (*Node, error) {
	s, err := n.plan(c, name, b)
	if err != nil {
		return nil, err
	}
	fd, mode := -1, s.Mode&0o777
	err = n.folder.asCaller(c, &n.Attributes, func() (err error) {
		switch b.Type {
		case nfs.Regular:
			fd, err = openBeneath(n.fd, name, unix.O_CREAT|unix.O_EXCL|unix.O_RDONLY, mode)
			return err
		case nfs.Directory:
			return unix.Mkdirat(n.fd, name, mode)
		case nfs.SymbolicLink:
			return unix.Symlinkat(b.Target, n.fd, name)
		}
		format := [...]uint32{nfs.BlockDevice: unix.S_IFBLK, nfs.CharDevice: unix.S_IFCHR, nfs.Socket: unix.S_IFSOCK, nfs.Pipe: unix.S_IFIFO}
		return unix.Mknodat(n.fd, name, format[b.Type]|mode, int(b.Device))
	})
	var child *Node
	switch {
	case err != nil:
	case fd >= 0:
		child, err = n.adopt(fd, name)
	default:
		child, err = n.child(name)
	}
	if err != nil {
		return nil, err
	}
	// A local user may have put another file under the name by now, so the settings are checked against what is there.
	a := &child.Attributes
	if child.isFolder() {
		s.Mode |= a.Mode & unix.S_ISGID
	}
	s.SetMode = s.Mode != a.Mode // the server's umask is not the caller's
	if err = c.maySet(a, &s); err == nil && (s.SetMode || s.SetUser || s.SetGroup || s.SetSize || s.Times != [2]nfs.TimeSetting{}) {
		err = child.apply(c, &s)
	}
	return child, err
}

// plan checks a create before anything is made, and returns the settings of the new file.
func (n *Node) plan(c *Caller, name string, b *Blueprint) (s nfs.Settings, err error) {
	if err := n.enter(c, name, mayWrite|mayExecute); err != nil {
		return s, err
	}
	switch {
	case isDots(name):
		return s, unix.EEXIST
	case (b.Type == nfs.BlockDevice || b.Type == nfs.CharDevice) && !c.isRoot():
		return s, unix.EPERM
	case strings.Contains(b.Target, "\x00"):
		return s, unix.EINVAL
	}
	if s = b.Settings; !s.SetMode {
		if s.Mode = 0o600; b.Type == nfs.Directory {
			s.Mode = 0o700
		}
	}
	s.SetSize = s.SetSize && s.Size != 0 && b.Type == nfs.Regular
	if b.How == nfs.Exclusive {
		s.Times[0].How, s.Times[1].How = nfs.ClientTime, nfs.ClientTime
		s.Times[0].Time, s.Times[1].Time = b.exclusiveTimes()
	}
	trial := s
	return s, c.maySet(&nfs.Attributes{Type: b.Type, User: c.User, Group: c.Group}, &trial)
}
