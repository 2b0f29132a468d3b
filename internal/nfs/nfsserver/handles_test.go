package nfsserver_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestHandlesSurviveRenamesAndRestarts(t *testing.T) {
	onBothPaths(t, func(t *testing.T, s *site, h *host) {
		s.put("a/b/file", "data", 0o644)
		file, folder := h.lookup("a", "b", "file"), h.lookup("a", "b")
		h.expect(nil, nfs.Rename, h.lookup("a"), "b", h.root, "c")
		h.expect(nil, nfs.GetAttr, file)
		must(t, os.Rename(s.path("c"), s.path("a/d"))) // behind the server's back
		must(t, os.Rename(s.path("a/d/file"), s.path("a/moved")))
		h.expectContent(file, "data")
		s.restart()
		h = s.connect()
		h.expectContent(file, "data")
		if parent := h.expect(nil, nfs.Lookup, folder, "..").Opaque(64); !bytes.Equal(parent, h.lookup("a")) || !bytes.Equal(file, h.lookup("a", "moved")) {
			t.Error("a file has two handles")
		}
		h.expect(nil, nfs.Link, file, folder, "second")
		h.expect(nil, nfs.Remove, folder, "second")
		h.expect(nil, nfs.GetAttr, file)
	})
}

func TestAPathLongerThanTheKernelTakes(t *testing.T) {
	s := newSite(t, "/dev/shm", millrace.Volume{NoRootSquash: true})
	h := s.connect()
	deep := h.root
	for range 40 {
		r := h.expect(nil, nfs.MkDir, deep, strings.Repeat("x", 255), mode(0o755))
		r.Bool()
		deep = r.Opaque(64)
	}
	s.restart()
	s.connect().expect(nil, nfs.GetAttr, deep)
}

func TestHandlesGoStale(t *testing.T) {
	onBothPaths(t, func(t *testing.T, s *site, h *host) {
		for _, remove := range []func(){
			func() { h.expect(nil, nfs.Remove, h.root, "file") },
			func() { must(t, os.Remove(s.path("file"))) },
			func() { s.put("other", "", 0o644); h.expect(nil, nfs.Rename, h.root, "other", h.root, "file") },
		} {
			s.put("file", "old", 0o644)
			file := h.lookup("file")
			h.write(nil, file, 0, "new")
			remove()
			s.put("file", "successor, perhaps in the same inode", 0o644)
			h.lookup("file")
			h.expect(nfs.Stale, nfs.GetAttr, file)
			h.expect(nfs.Stale, nfs.Read, file, uint64(0), 10)
			h.write(nfs.Stale, file, 0, "x")
		}
	})
}

func TestNoBitOfAHandleCanBeChanged(t *testing.T) {
	s := newSite(t, "/dev/shm", millrace.Volume{NoRootSquash: true})
	s.put("file", "data", 0o644)
	h := s.connect()
	file := h.lookup("file")
	h.expectContent(file, "data") // so that it is open
	for bit := range 8 * len(file) {
		forged, want := bytes.Clone(file), nfs.Stale
		if forged[bit/8] ^= 1 << (bit % 8); bit < 8 {
			want = nfs.BadHandle
		}
		h.expect(want, nfs.Read, forged, uint64(0), 4)
	}
	h.expect(nfs.BadHandle, nfs.GetAttr, file[:8])
}

func TestNothingLeadsOut(t *testing.T) {
	onBothPaths(t, func(t *testing.T, s *site, h *host) {
		s.put("../secret", "secret", 0o644)
		s.put("leaving/file", "data", 0o644)
		must(t, os.Symlink("..", s.path("up")))
		must(t, os.Symlink("../secret", s.path("link")))
		if !bytes.Equal(h.lookup("..", ".."), h.root) {
			t.Error("the root has a parent")
		}
		for _, name := range []string{"../secret", "up/secret", "/", "", "link\x00"} {
			h.expect(unix.EACCES, nfs.Lookup, h.root, name)
			h.expect(unix.EACCES, nfs.Create, h.root, name, nfs.Unchecked, mode(0o644))
			h.expect(unix.EACCES, nfs.Remove, h.root, name)
			h.expect(unix.EACCES, nfs.Rename, h.root, "link", h.root, name)
		}
		link := h.lookup("link")
		h.expect(unix.ENAMETOOLONG, nfs.Lookup, h.root, strings.Repeat("x", 256))
		h.expect(unix.ENOTDIR, nfs.Lookup, h.lookup("up"), "secret")
		h.expect(unix.EINVAL, nfs.Read, link, uint64(0), 6)
		h.expect(unix.EINVAL, nfs.SetAttr, link, nfs.Settings{SetSize: true}, 0)
		h.expect(unix.EEXIST, nfs.Create, h.root, "link", nfs.Unchecked, nfs.Settings{SetSize: true})
		h.expect(unix.EINVAL, nfs.Rename, h.root, "..", h.root, "x")
		h.expect(nil, nfs.SetAttr, link, nfs.Settings{SetMode: true, Times: [2]nfs.TimeSetting{1: {How: nfs.ClientTime}}}, 0)
		h.expect(nil, nfs.Link, link, h.root, "hard")
		h.expect(unix.EINVAL, nfs.Read, h.lookup("hard"), uint64(0), 6)
		if info, err := os.Stat(s.path("../secret")); err != nil || info.Size() != 6 || info.Mode() != 0o644 || info.ModTime().Unix() == 0 {
			t.Errorf("the file outside was changed: %v, %v", info, err)
		}

		folder, file := h.lookup("leaving"), h.lookup("leaving", "file")
		must(t, os.Rename(s.path("leaving"), s.path("../left")))
		must(t, os.Symlink("../left", s.path("leaving")))
		h.expect(nfs.Stale, nfs.Lookup, folder, "..")
		h.expect(nfs.Stale, nfs.Read, file, uint64(0), 4)
	})
}

func TestRacingRenamesNeitherLeadOutNorMakeStale(t *testing.T) {
	s := newSite(t, "/dev/shm", millrace.Volume{NoRootSquash: true})
	s.put("../outside/secret", "", 0o644)
	s.put("swapped/inside", "", 0o644)
	s.put("a/moving/file", "", 0o644)
	must(t, os.Symlink(filepath.Join(s.dir, "../outside"), s.path("link")))
	h, mover := s.connect(), s.connect()
	mover.XID = 1 << 30
	swapped, a, file := h.lookup("swapped"), h.lookup("a"), h.lookup("a", "moving", "file")
	var group sync.WaitGroup
	group.Go(func() {
		for range 500 {
			_ = unix.Renameat2(unix.AT_FDCWD, s.path("swapped"), unix.AT_FDCWD, s.path("link"), unix.RENAME_EXCHANGE)
			mover.expect(nil, nfs.Rename, a, "moving", h.root, "moving")
			mover.expect(nil, nfs.Rename, h.root, "moving", a, "moving")
		}
	})
	for range 1000 {
		h.expect(nil, nfs.GetAttr, file)
		if r, err := h.exchange(h.encode(nfs.Program, nfs.Lookup, swapped, "secret")); err != nil || r.Uint32() == 0 {
			t.Fatal("a lookup led out, or failed: ", err)
		}
	}
	group.Wait()
}

func TestAHandleAdmitsNobody(t *testing.T) {
	s := newSite(t, "", millrace.Volume{})
	root := s.connect().root
	s.config.Volumes = []millrace.Volume{{Name: "old", Source: t.TempDir()}, {Source: t.TempDir(), Name: "share"}}
	s.restart()
	s.connect().expect(nfs.Stale, nfs.GetAttr, root) // the name is now another folder's

	h := s.connect()
	must(t, s.server.Remove(t.Context(), "share"))
	if _, err := h.receive(); err == nil {
		t.Error("a host of a removed export is still connected")
	}
	must(t, s.server.Add(t.Context(), millrace.Volume{Source: s.dir}))
	h = s.connect()
	h.expect(nil, nfs.GetAttr, root)
	must(t, s.server.Remove(t.Context(), "share"))
	must(t, s.server.Add(t.Context(), millrace.Volume{Source: s.dir, Allow: []string{"127.0.0.2"}}))
	h = s.dial()
	h.expect(nfs.Denied, nfs.GetAttr, root)
}

func TestADamagedKeyIsNamed(t *testing.T) {
	state := t.TempDir()
	must(t, os.WriteFile(filepath.Join(state, "nfs-key"), []byte("2 00\n"), 0o600))
	config := millrace.Config{StateDir: state, Ports: testbed.FreePorts(), Volumes: []millrace.Volume{{Name: "x", Source: t.TempDir()}}}
	if _, err := millrace.Serve(t.Context(), config); err == nil || !strings.Contains(err.Error(), "nfs-key is damaged") {
		t.Fatal(err)
	}
	must(t, os.WriteFile(filepath.Join(state, "nfs-key"), fmt.Appendf(nil, "1 %064x\n", 7), 0o600)) // the stored format
	testbed.Serve(t, config)
}
