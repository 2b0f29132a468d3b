package folder

import (
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// Hosts keep handles across upgrades, so these bytes never change.
func TestHandleFormat(t *testing.T) {
	f := &Folder{tag: TagOf("share"), signer: newSigner(make([]byte, 32), "share", identity{2, 3})}
	handle := f.handleOf(identity{0x1234, fold([]byte{1, 2, 3, 4, 5, 6, 7, 8})})
	if got := hex.EncodeToString(handle[:]); got != "01bc45ac352fe43f00000000000012347eb5108b368a78ed16fe0ab968d787789a35a95a4dd3d7b2" {
		t.Error(got)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// openOnDisk returns a folder that syncs even if it is in memory, and a way to make files in it.
func openOnDisk(t *testing.T) (*Folder, func(name string) *File) {
	dir := t.TempDir()
	f, err := Open(dir, "share", nil)
	must(t, err)
	f.InMemory = false
	t.Cleanup(func() { fsync = unix.Fsync; must(t, f.Close()) })
	return f, func(name string) *File {
		must(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
		root, err := f.revisit(f.rootID)
		must(t, err)
		n, err := root.child(name)
		must(t, err)
		defer n.Close()
		file, err := f.OpenFile(new(Caller), new(n.Handle()), true)
		must(t, err)
		return file
	}
}

func write(file *File, stable bool) (uint64, error) {
	w := &Write{Caller: new(Caller), Data: []byte("data"), Stable: stable}
	_, verifier := file.Write([]*Write{w}, new(atomic.Bool))
	return verifier, w.Err
}

func TestAFailedSyncIsNeverFollowedByAFalseSuccess(t *testing.T) {
	f, create := openOnDisk(t)
	file := create("file")
	defer file.Release()
	var a nfs.Attributes
	for name, trigger := range map[string]func() error{
		"a commit":       func() error { _, err := file.Commit(&a); return err },
		"a stable write": func() error { _, err := write(file, true); return err },
		"closing":        func() error { return f.files.sweep(forever, 0) },
	} {
		written, err := write(file, false)
		must(t, err)
		fsync = func(int) error { return unix.ENOSPC }
		if err := trigger(); !errors.Is(err, unix.ENOSPC) {
			t.Errorf("%s: %v", name, err)
		}
		fsync = unix.Fsync // the kernel reports a failure once
		if committed, err := file.Commit(&a); err != nil || committed == written {
			t.Errorf("after %s failed, the verifier is the same, or: %v", name, err)
		}
	}
}

func TestOpenFilesAreBoundedAndSyncedBeforeTheyClose(t *testing.T) {
	f, create := openOnDisk(t)
	var syncs atomic.Int32
	fsync = func(int) error { syncs.Add(1); return nil }
	const count = 2 * maxOpen
	for i := range count {
		file := create(strconv.Itoa(i))
		_, err := write(file, false)
		must(t, err)
		file.Release()
	}
	f.files.mu.Lock()
	open := len(f.files.open)
	f.files.mu.Unlock()
	if open > maxOpen+1 || int(syncs.Load()) < count-open {
		t.Errorf("%d of %d files are open, after %d syncs", open, count, syncs.Load())
	}
	must(t, f.files.sweep(forever, 0))
}

func TestPlacesAreBounded(t *testing.T) {
	var p places
	must(t, p.init())
	defer p.free()
	p.note(2, place{1, "folder"}, true, false)
	for inode := range uint64(3 * remembered) {
		p.note(inode+10, place{2, "file"}, false, false)
	}
	_, _, first := p.path(10, 1)
	names, _, last := p.path(3*remembered, 1)
	if first || !last || len(names) != 2 || p.hint(10) != 2 || len(p.files.young)+len(p.files.old) > 2*remembered {
		t.Errorf("the first is known: %v, the last: %v as %q", first, last, names)
	}
}

func TestOneSearchServesManyHandles(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Mkdir(dir+"/elsewhere", 0o700))
	f, err := Open(dir, "share", nil)
	must(t, err)
	defer f.Close()
	root, err := f.revisit(f.rootID)
	must(t, err)
	var handles []Handle
	for _, name := range []string{"deleted", "also deleted", "moved"} {
		n, _, err := root.Make(new(Caller), name, &Blueprint{Type: nfs.Regular})
		must(t, err)
		handles = append(handles, n.Handle())
		n.Close()
	}
	must(t, errors.Join(os.Remove(dir+"/deleted"), os.Remove(dir+"/also deleted"), os.Rename(dir+"/moved", dir+"/elsewhere/moved")))
	for i, want := range []error{nfs.Stale, nfs.Stale, nil} {
		n, err := f.Find(&Caller{NoWait: i > 0}, &handles[i]) // only the first may search
		if n.Close(); !errors.Is(err, want) {
			t.Errorf("handle %d: got %v, want %v", i, err, want)
		}
	}
}
