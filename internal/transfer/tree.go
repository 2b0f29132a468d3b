package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/volume/file"
)

// filesAtOnce is how many files of a tree are copied at once.
const filesAtOnce = 8

// tree is a folder, here or on an NFS server. Names are relative to it.
type tree interface {
	fs.ReadLinkFS
	io.Closer
	Mkdir(name string, perm fs.FileMode) error
	Symlink(target, name string) error
	Remove(name string) error
	open(name string) (source, error)
	create(name string, size int64, perm fs.FileMode, force bool) (sink, error)
	// finish makes a folder's entries durable and, if the copy created it, gives it its permissions.
	finish(name string, perm fs.FileMode, created bool) error
}

// localTree is not an os.DirFS, which takes only names in UTF-8.
type localTree string

func (t localTree) path(name string) string                   { return filepath.Join(string(t), name) }
func (t localTree) Open(name string) (fs.File, error)         { return os.Open(t.path(name)) }
func (t localTree) Lstat(name string) (fs.FileInfo, error)    { return os.Lstat(t.path(name)) }
func (t localTree) ReadLink(name string) (string, error)      { return os.Readlink(t.path(name)) }
func (t localTree) Mkdir(name string, perm fs.FileMode) error { return os.Mkdir(t.path(name), perm) }
func (t localTree) Symlink(target, name string) error         { return os.Symlink(target, t.path(name)) }
func (t localTree) Remove(name string) error                  { return os.Remove(t.path(name)) }
func (localTree) Close() error                                { return nil }

func (t localTree) open(name string) (source, error) {
	return file.Open(t.path(name), file.Options{ReadOnly: true})
}

func (t localTree) create(name string, size int64, perm fs.FileMode, force bool) (sink, error) {
	return openLocalFile(t.path(name), size, perm, force)
}

func (t localTree) finish(name string, perm fs.FileMode, created bool) error {
	folder, err := os.Open(t.path(name))
	if err != nil {
		return err
	}
	if created {
		err = folder.Chmod(perm)
	}
	return errors.Join(err, folder.Sync(), folder.Close())
}

// baseName returns the last part of a path or URL.
func baseName(name string) string {
	if u, err := url.Parse(name); err == nil && millrace.IsURL(name) {
		name = u.Path
	}
	if name = filepath.Base(name); name == "/" || name == ".." {
		return "."
	}
	return name
}

// openSourceTree returns nil if the source is not a folder.
func openSourceTree(ctx context.Context, client *millrace.Client, from string) (tree, error) {
	if isNFS(from) {
		if remote, err := openRemote(ctx, client, from); !errors.Is(err, unix.ENOTDIR) {
			return remote, err
		}
	} else if isFolder(from) {
		resolved, err := filepath.EvalSymlinks(from)
		return localTree(resolved), err
	}
	return nil, nil
}

func isFolder(name string) bool {
	info, err := os.Stat(name)
	return err == nil && info.IsDir()
}

// openDestinationTree returns the folder that a tree goes into, and its name there.
func openDestinationTree(ctx context.Context, client *millrace.Client, to, from string) (tree, string, error) {
	switch {
	case isNFS(to):
		return openRemoteDestination(ctx, client, to, from)
	case millrace.IsURL(to):
		return nil, "", errors.New("a folder can be copied only to a folder, here or on an NFS server")
	case isFolder(to):
		resolved, err := filepath.EvalSymlinks(to)
		return localTree(resolved), baseName(from), err
	}
	to = filepath.Clean(to)
	return localTree(filepath.Dir(to)), filepath.Base(to), nil
}

// checkReplace returns what has a name now, if the copy may put something of that type there.
func checkReplace(t tree, name string, kind fs.FileMode, force bool) (fs.FileInfo, error) {
	existing, err := t.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case existing.Mode().Type() != kind:
		return nil, fmt.Errorf("%q exists, and is of another type: move it away first", name)
	case !force && kind != fs.ModeDir:
		return nil, fmt.Errorf("%q exists: add --force to overwrite it", name)
	}
	return existing, nil
}

// item is one thing to copy.
type item struct {
	from, to string
	mode     fs.FileMode
	size     int64
	exists   bool // at the destination
}

// treeCopy lists and checks everything before it writes, so a refusal leaves the destination as it was, and a
// folder that is copied into itself ends.
type treeCopy struct {
	in, out tree
	force   bool
	items   []item // each folder before what it holds
	total   int64
}

func copyTree(ctx context.Context, in, out tree, name string, options Options) error {
	c := &treeCopy{in: in, out: out, force: options.Force}
	top, err := in.Lstat(".")
	if err == nil {
		err = c.plan(ctx, ".", name, top, true)
	}
	if err == nil {
		err = c.run(ctx, options.start(c.total))
	}
	if err == nil && !c.items[0].exists {
		err = out.finish(".", 0, false)
	}
	return err
}

func (c *treeCopy) plan(ctx context.Context, from, to string, info fs.FileInfo, mayExist bool) (err error) {
	it := item{from: from, to: to, mode: info.Mode()}
	if kind := it.mode.Type(); kind == 0 {
		it.size = info.Size()
	} else if kind != fs.ModeDir && kind != fs.ModeSymlink {
		return fmt.Errorf("%q is a device, a pipe or a socket, which cannot be copied: nothing was written", from)
	}
	if mayExist {
		existing, err := checkReplace(c.out, to, it.mode.Type(), c.force)
		if it.exists = existing != nil; err != nil {
			return err
		}
	}
	if c.items, c.total = append(c.items, it), c.total+it.size; !info.IsDir() {
		return ctx.Err()
	}
	entries, err := fs.ReadDir(c.in, from)
	if err != nil {
		return err
	}
	// A name that is listed twice could otherwise be made a symbolic link, and then written through.
	for _, entry := range slices.CompactFunc(entries, func(a, b fs.DirEntry) bool { return a.Name() == b.Name() }) {
		if info, err = entry.Info(); err == nil {
			err = c.plan(ctx, path.Join(from, entry.Name()), path.Join(to, entry.Name()), info, it.exists)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *treeCopy) run(ctx context.Context, progress func(int64)) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(filesAtOnce + 1)
	group.Go(func() error {
		for _, it := range c.items {
			switch {
			case running.Err() != nil:
				return running.Err()
			case !it.mode.IsDir():
				group.Go(func() error { return c.copyItem(running, it, progress) })
			case !it.exists:
				if err := c.out.Mkdir(it.to, 0o700); err != nil {
					return err
				}
			}
		}
		return nil
	})
	err := group.Wait()
	for _, it := range slices.Backward(c.items) {
		if err == nil && it.mode.IsDir() {
			err = c.out.finish(it.to, it.mode.Perm(), !it.exists)
		}
	}
	return err
}

func (c *treeCopy) copyItem(ctx context.Context, it item, progress func(int64)) error {
	if it.mode.Type() == fs.ModeSymlink {
		target, err := c.in.ReadLink(it.from)
		if err == nil && it.exists {
			err = c.out.Remove(it.to)
		}
		if err != nil {
			return err
		}
		return c.out.Symlink(target, it.to)
	}
	in, err := c.in.open(it.from)
	if err != nil {
		return err
	}
	defer in.Close()
	err = copyFile(ctx, in, func() (sink, error) { return c.out.create(it.to, in.Size(), it.mode.Perm(), c.force) }, progress)
	if err != nil {
		return fmt.Errorf("copy %q: %w", it.from, err)
	}
	return nil
}
