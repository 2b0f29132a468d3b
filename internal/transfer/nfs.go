package transfer

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
)

func isNFS(name string) bool {
	name = strings.ToLower(strings.TrimSpace(name))
	return strings.HasPrefix(name, "nfs://") || strings.HasPrefix(name, "nfs+rdma://")
}

// remoteTree is a folder on an NFS server.
type remoteTree struct {
	*millrace.FS
	stop func() bool
}

// cleanUpTime is how long an interrupted copy may take to remove its drafts.
const cleanUpTime = 2 * time.Second

// openRemote connects to a folder until Close, or until shortly after ctx ends.
func openRemote(ctx context.Context, client *millrace.Client, name string) (*remoteTree, error) {
	folder, err := client.OpenFS(ctx, name)
	if err != nil {
		return nil, err
	}
	hangUp := func() { time.AfterFunc(cleanUpTime, func() { _ = folder.Close() }) }
	return &remoteTree{folder, context.AfterFunc(ctx, hangUp)}, nil
}

// openRemoteDestination returns the folder that a copy goes into, and its name there.
func openRemoteDestination(ctx context.Context, client *millrace.Client, to, from string) (*remoteTree, string, error) {
	folder, err := openRemote(ctx, client, to)
	if !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) {
		return folder, baseName(from), err
	}
	u, _ := url.Parse(strings.TrimSpace(to)) // it has just been parsed
	if strings.HasSuffix(u.Path, "/") {
		return nil, "", fmt.Errorf("there is no folder %q: create it first", u.Path)
	}
	var name string
	u.Path, name = path.Split(u.Path)
	folder, err = openRemote(ctx, client, u.String())
	return folder, name, err
}

func (t *remoteTree) Close() error {
	t.stop()
	return t.FS.Close()
}

type remoteSource struct {
	*millrace.File
	size int64
}

func (s remoteSource) Size() int64 { return s.size }

func (t *remoteTree) open(name string) (source, error) {
	opened, err := t.Open(name)
	if err != nil {
		return nil, err
	}
	info, err := opened.Stat()
	if err != nil {
		return nil, err
	}
	return remoteSource{opened.(*millrace.File), info.Size()}, nil
}

// finish has nothing to sync, since a server makes each change to a folder durable.
func (t *remoteTree) finish(name string, perm fs.FileMode, created bool) error {
	if created {
		return t.Chmod(name, perm)
	}
	return nil
}

// remoteSink writes beside its destination and renames at the end, as fileSink does.
type remoteSink struct {
	*millrace.File
	tree        *remoteTree
	name, draft string // draft is empty once it is gone
	force       bool
}

func (t *remoteTree) create(name string, size int64, perm fs.FileMode, force bool) (sink, error) {
	if existing, err := checkReplace(t, name, 0, force); err != nil {
		return nil, err
	} else if existing != nil {
		perm = existing.Mode().Perm()
	}
	s := &remoteSink{tree: t, name: name, draft: path.Join(path.Dir(name), draftPrefix+rand.Text()), force: force}
	var err error
	if s.File, err = t.Create(s.draft, perm); err != nil {
		return nil, fmt.Errorf("cannot write %q: %w", name, errors.Unwrap(err))
	}
	if size >= holeSize { // it may end in a hole
		if err := s.Truncate(size); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

func (*remoteSink) zero(_, _ int64) error { return nil }

func (s *remoteSink) commit(context.Context) error {
	if err := s.Sync(); err != nil {
		return err
	}
	if _, err := checkReplace(s.tree, s.name, 0, s.force); err != nil {
		return err
	}
	err := s.tree.Rename(s.draft, s.name)
	if err == nil {
		s.draft = ""
	}
	return err
}

func (s *remoteSink) Close() error {
	if s.draft != "" {
		_ = s.tree.Remove(s.draft) // the failure that led here is the one to report
	}
	return s.File.Close()
}
