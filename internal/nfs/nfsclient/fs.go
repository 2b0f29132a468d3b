package nfsclient

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

// FS is a folder on a server. It caches nothing, and is safe for concurrent use.
type FS struct {
	call        caller
	root        node
	maxTransfer int
}

// NewFS returns the folder that a session has opened. It uses the poll queues, if there are any.
func NewFS(session *initiator.Session) (*FS, error) {
	d, ok := session.Driver().(*driver)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	if d.root.Type != nfs.Directory {
		return nil, unix.ENOTDIR
	}
	call := func(c *command) error {
		return session.Do(context.Background(), &initiator.Request{Op: initiator.Custom, Command: c}, true)
	}
	return &FS{call, d.root, session.Info().MaxTransfer}, nil
}

// validPath is fs.ValidPath, except that a name may be any bytes.
func validPath(name string) bool { return fs.ValidPath(strings.ToValidUTF8(name, "?")) }

func pathError(op, name string, err error) error {
	if err != nil {
		return &fs.PathError{Op: op, Path: name, Err: err}
	}
	return nil
}

func (f *FS) find(name string, follow bool) (n node, err error) {
	if !validPath(name) {
		return n, fs.ErrInvalid
	}
	if n, err = f.call.walk(f.root, name, follow); err == nil && slices.Equal(n.handle, f.root.handle) {
		n.Attributes, err = f.call.getAttr(n.handle)
	}
	return n, err
}

// Open implements fs.FS. The file is a *File.
func (f *FS) Open(name string) (fs.File, error) {
	n, err := f.find(name, true)
	if err != nil {
		return nil, pathError("open", name, err)
	}
	return &File{fs: f, name: name, node: n}, nil
}

// Stat implements fs.StatFS.
func (f *FS) Stat(name string) (fs.FileInfo, error) { return f.stat("stat", name, true) }

// Lstat implements fs.ReadLinkFS.
func (f *FS) Lstat(name string) (fs.FileInfo, error) { return f.stat("lstat", name, false) }

func (f *FS) stat(op, name string, follow bool) (fs.FileInfo, error) {
	n, err := f.find(name, follow)
	if err != nil {
		return nil, pathError(op, name, err)
	}
	return &fileInfo{path.Base(name), n.Attributes}, nil
}

// ReadLink implements fs.ReadLinkFS.
func (f *FS) ReadLink(name string) (target string, err error) {
	n, err := f.find(name, false)
	if err == nil {
		target, err = f.call.readLink(n.handle)
	}
	return target, pathError("readlink", name, err)
}

// parent returns the folder of a name, and its last part.
func (f *FS) parent(name string) ([]byte, string, error) {
	dir, base := path.Split(name)
	switch {
	case !validPath(name) || name == ".":
		return nil, "", fs.ErrInvalid
	case len(base) > nfs.MaxName:
		return nil, "", unix.ENAMETOOLONG
	}
	n, err := f.call.walk(f.root, dir, true)
	return n.handle, base, err
}

// make runs CREATE, MKDIR or SYMLINK.
func (f *FS) make(number uint32, name string, perm fs.FileMode, target string) (n node, err error) {
	dir, base, err := f.parent(name)
	if err != nil {
		return n, err
	}
	c := newCommand(number, dir, base)
	if number == nfs.Create {
		c.args.Uint32(nfs.Guarded)
	}
	if (&nfs.Settings{SetMode: true, Mode: uint32(perm.Perm())}).Encode(&c.args); number == nfs.Symlink {
		c.args.String(target)
	}
	c.decode = results(func(r *oncrpc.Reader) {
		if r.Bool() {
			n.handle = decodeHandle(r)
		}
		n.DecodeOptional(r)
	})
	if err = f.call(c); err == nil && (n.handle == nil || n.Type == 0) {
		return f.call.lookup(dir, base)
	}
	return n, err
}

// Create makes an empty file, and fails if the name is taken. No umask applies.
func (f *FS) Create(name string, perm fs.FileMode) (*File, error) {
	n, err := f.make(nfs.Create, name, perm, "")
	if err != nil {
		return nil, pathError("create", name, err)
	}
	return &File{fs: f, name: name, node: n}, nil
}

// Mkdir makes a folder. No umask applies.
func (f *FS) Mkdir(name string, perm fs.FileMode) error {
	_, err := f.make(nfs.MkDir, name, perm, "")
	return pathError("mkdir", name, err)
}

// Symlink makes name a symbolic link to target.
func (f *FS) Symlink(target, name string) error {
	if len(target) > nfs.MaxPath {
		return pathError("symlink", name, unix.ENAMETOOLONG)
	}
	_, err := f.make(nfs.Symlink, name, fs.ModePerm, target)
	return pathError("symlink", name, err)
}

// Chmod sets a file's permission bits.
func (f *FS) Chmod(name string, perm fs.FileMode) error {
	n, err := f.find(name, true)
	if err == nil {
		err = f.call.setAttr(n.handle, nfs.Settings{SetMode: true, Mode: uint32(perm.Perm())})
	}
	return pathError("chmod", name, err)
}

// Remove removes a file or an empty folder.
func (f *FS) Remove(name string) error {
	dir, base, err := f.parent(name)
	if err != nil {
		return pathError("remove", name, err)
	}
	if err = f.call(newCommand(nfs.Remove, dir, base)); errors.Is(err, unix.EISDIR) || errors.Is(err, unix.EPERM) {
		if second := f.call(newCommand(nfs.RmDir, dir, base)); !errors.Is(second, unix.ENOTDIR) {
			err = second
		}
	}
	return pathError("remove", name, err)
}

// Rename moves a file or folder, and replaces what has the new name.
func (f *FS) Rename(from, to string) error {
	dir, base, err := f.parent(from)
	if err != nil {
		return pathError("rename", from, err)
	}
	c := newCommand(nfs.Rename, dir, base)
	if dir, base, err = f.parent(to); err != nil {
		return pathError("rename", to, err)
	}
	c.args.Opaque(dir)
	c.args.String(base)
	return pathError("rename", from, f.call(c))
}
