package nfsserver_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestCreateModes(t *testing.T) {
	onBothPaths(t, func(t *testing.T, s *site, h *host) {
		for range 2 {
			h.expect(nil, nfs.Create, h.root, "file", nfs.Exclusive, uint64(0xfedcba9876543210))
			s.restart()
			h = s.connect()
		}
		file := h.lookup("file")
		h.expect(unix.EEXIST, nfs.Create, h.root, "file", nfs.Exclusive, uint64(1))
		h.expect(unix.EEXIST, nfs.Create, h.root, "file", nfs.Guarded, mode(0o644))
		h.expect(nil, nfs.SetAttr, file, mode(0o444), 0)
		h.write(nil, file, 0, "the owner may")
		h.expect(nil, nfs.Create, h.root, "file", nfs.Unchecked, mode(0o666))
		h.expectContent(file, "the owner may")
		h.expect(nil, nfs.Create, h.root, "file", nfs.Unchecked, nfs.Settings{SetSize: true})
		h.expectContent(file, "")
		h.expect(nfs.NotSync, nfs.SetAttr, file, mode(0), 1, uint64(5))
		h.expect(nil, nfs.MkNod, h.root, "pipe", int(nfs.Pipe), mode(0o666))
		h.expect(unix.EINVAL, nfs.Read, h.lookup("pipe"), uint64(0), 1)
		h.expect(nfs.BadType, nfs.MkNod, h.root, "x", int(nfs.Regular))
		h.write(unix.EFBIG, file, 1<<63-1, "xx")
		for name, want := range map[string]os.FileMode{"file": 0o444, "pipe": os.ModeNamedPipe | 0o666} {
			if info, err := os.Stat(s.path(name)); err != nil || info.Mode() != want {
				t.Errorf("%s: %v, %v", name, info, err)
			}
		}
	})
}

func TestWritesReportTheirChangeAndVerifier(t *testing.T) {
	onBothPaths(t, func(t *testing.T, s *site, h *host) {
		s.put("file", "abc", 0o644)
		file := h.lookup("file")
		var before, after nfs.Attributes
		before.Decode(h.expect(nil, nfs.GetAttr, file))
		r := h.write(nil, file, 3, "defgh")
		if !r.Bool() || r.Uint64() != 3 || nfs.DecodeTime(r) != before.Modified || nfs.DecodeTime(r) != before.Changed {
			t.Error("wrong attributes before")
		}
		after.DecodeOptional(r)
		count, committed, verifier := r.Uint32(), r.Uint32(), r.Uint64()
		commit := func() uint64 {
			r := h.expect(nil, nfs.Commit, file, uint64(0), 0)
			nfs.SkipChange(r)
			return r.Uint64()
		}
		var system unix.Statfs_t
		must(s, unix.Statfs(s.dir, &system))
		stability := uint32(nfs.Unstable)
		if system.Type == unix.TMPFS_MAGIC {
			stability = nfs.FileSync
		}
		if after.Size != 8 || count != 5 || committed != stability || commit() != verifier {
			t.Errorf("size %d, count %d, committed %d, or the verifier changed", after.Size, count, committed)
		}
		s.restart()
		if h = s.connect(); commit() == verifier {
			t.Error("the verifier outlived the server")
		}
	})
}

func TestARepeatedCallGetsTheFirstReply(t *testing.T) {
	onBothPaths(t, func(t *testing.T, s *site, h *host) {
		s.put("file", "", 0o644)
		call := h.encode(nfs.Program, nfs.Remove, h.root, "file")
		_, err := h.Write(slices.Concat(record(call), record(call))) // the second while the first may be running
		must(t, err)
		first, err := h.receive()
		must(t, err)
		second, err := h.receive()
		must(t, err)
		s.put("file", "", 0o644)
		third, err := s.dial().exchange(call)
		must(t, err)
		if !bytes.Equal(first.Rest, second.Rest) || !bytes.Equal(first.Rest, third.Rest) || first.Uint32() != 0 {
			t.Error("the replies differ")
		}
		h.XID-- // the same XID, but another call
		h.expect(unix.ENOENT, nfs.Remove, h.root, "none")
		h.lookup("file")
	})
}

func TestPermissions(t *testing.T) {
	s := newSite(t, "", millrace.Volume{})
	s.put("private", "secret", 0o600)
	s.put("public", "text", 0o644)
	s.put("closed/file", "", 0o644)
	s.put("sticky/file", "", 0o666|os.ModeSetuid)
	must(t, errors.Join(os.Chmod(s.path("closed"), 0o700), os.Chmod(s.path("sticky"), 0o777|os.ModeSticky)))
	h := s.connect()
	private, public, closed, sticky := h.lookup("private"), h.lookup("public"), h.lookup("closed"), h.lookup("sticky")
	for _, id := range []uint32{0, 54321, 1<<32 - 1} {
		h.Credential = oncrpc.Credential{User: id, Group: id}
		if id != 54321 && os.Geteuid() == oncrpc.Nobody {
			continue // these become the files' owner
		}
		h.expectContent(public, "text")
		h.write(unix.EACCES, public, 0, "x")
		h.expect(unix.EACCES, nfs.Read, private, uint64(0), 6)
		h.expect(unix.EACCES, nfs.Lookup, closed, "file")
		h.expect(unix.EACCES, nfs.ReadDir, closed, uint64(0), uint64(0), 4096)
		h.expect(unix.EACCES, nfs.MkDir, h.root, "new", mode(0o755))
		h.expect(unix.EACCES, nfs.Remove, h.root, "public")
		h.expect(unix.EACCES, nfs.SetAttr, public, nfs.Settings{SetSize: true}, 0)
		h.expect(unix.EPERM, nfs.SetAttr, public, mode(0o666), 0)
		h.expect(unix.EPERM, nfs.SetAttr, public, nfs.Settings{SetUser: true, User: 54321}, 0)
		h.expect(unix.EPERM, nfs.Remove, sticky, "file")
		h.expect(unix.EPERM, nfs.Link, private, sticky, "pinned")
		h.expect(unix.EPERM, nfs.MkNod, sticky, "device", int(nfs.CharDevice), mode(0o666), 1, 3)
		r := h.expect(nil, nfs.Access, public, 0x3f)
		if nfs.SkipOptional(r); r.Uint32() != nfs.MayRead {
			t.Error("wrong rights")
		}
	}
	h.Credential = oncrpc.Credential{User: 54321, Group: 54322}
	h.write(nil, h.lookup("sticky", "file"), 0, "x")
	if info, err := os.Stat(s.path("sticky/file")); err != nil || info.Mode() != 0o666 {
		t.Errorf("a stranger's write kept the set-user-id bit: %v, %v", info, err)
	}
	if os.Geteuid() != 0 {
		h.expect(unix.EPERM, nfs.Create, sticky, "new", nfs.Guarded, mode(0o644)) // it could not be the caller's
		return
	}
	h.expect(nil, nfs.Create, sticky, "new", nfs.Guarded, mode(0o644))
	var a nfs.Attributes
	if a.Decode(h.expect(nil, nfs.GetAttr, h.lookup("sticky", "new"))); a.User != 54321 || a.Group != 54322 {
		t.Errorf("the new file is of %d:%d", a.User, a.Group)
	}
	must(t, errors.Join(os.Chown(s.path("closed"), 1, 777), os.Chmod(s.path("closed"), 0o770)))
	h.Credential.GroupCount, h.Credential.Groups[0] = 1, 777
	h.expect(nil, nfs.MkDir, closed, "by group", mode(0o755))
}

func TestReadOnly(t *testing.T) {
	s := newSite(t, "", millrace.Volume{ReadOnly: true, NoRootSquash: true})
	s.put("folder/file", "data", 0o666)
	h := s.connect()
	folder, file := h.lookup("folder"), h.lookup("folder", "file")
	h.expectContent(file, "data")
	for number, args := range map[uint32][]any{
		nfs.SetAttr: {file, mode(0), 0}, nfs.Write: {file, uint64(0), 1, nfs.FileSync, "x"},
		nfs.Create: {folder, "file", nfs.Unchecked, nfs.Settings{SetSize: true}}, nfs.MkDir: {folder, "x", mode(0)},
		nfs.Symlink: {folder, "x", mode(0), "y"}, nfs.MkNod: {folder, "x", int(nfs.Pipe), mode(0)}, nfs.Remove: {folder, "file"},
		nfs.RmDir: {h.root, "folder"}, nfs.Rename: {folder, "file", folder, "x"}, nfs.Link: {file, folder, "x"},
	} {
		h.expect(unix.EROFS, number, args...)
	}
	h.expectContent(file, "data")
}

func TestAListingStaysRightWhileTheFolderChanges(t *testing.T) {
	s := newSite(t, "", millrace.Volume{NoRootSquash: true})
	const count = 600
	for i := range count {
		s.put(fmt.Sprint("stays ", i), "", 0o644)
		s.put(fmt.Sprint("goes ", i), "", 0o644)
	}
	h, seen := s.connect(), map[string]int{}
	h.expect(nfs.TooSmall, nfs.ReadDir, h.root, uint64(0), uint64(0), 120)
	for cookie, page, end := uint64(0), 0, false; !end; page++ {
		r := h.expect(nil, nfs.ReadDir, h.root, cookie, uint64(0), 1000)
		if len(r.Rest) > 1000 {
			t.Fatalf("a reply of %d bytes", len(r.Rest))
		}
		nfs.SkipOptional(r)
		for r.Uint64(); r.Bool(); cookie = r.Uint64() {
			r.Uint64()
			seen[r.String(255)]++
		}
		end = r.Bool()
		for i := 10 * page; i < 10*page+10; i++ {
			_ = os.Remove(s.path(fmt.Sprint("goes ", i)))
		}
		s.put(fmt.Sprint("comes ", page), "", 0o644)
	}
	for i := range count {
		if times := seen[fmt.Sprint("stays ", i)]; times != 1 {
			t.Fatalf("file %d was listed %d times", i, times)
		}
	}
}

// sampleCalls has a valid call of each procedure that changes something, and of some that do not.
func sampleCalls(h *host) (calls []oncrpc.Writer) {
	file := h.lookup("file")
	for number, args := range [][]any{
		nfs.SetAttr: {file, nfs.Settings{SetSize: true}, 0}, nfs.Lookup: {h.root, "file"}, nfs.Access: {file, 1}, nfs.Read: {file, uint64(0), 4},
		nfs.Write: {file, uint64(0), 4, nfs.FileSync, "xxxx"}, nfs.Create: {h.root, "a", nfs.Guarded, mode(0o644)},
		nfs.MkDir: {h.root, "b", mode(0o755)}, nfs.Symlink: {h.root, "c", mode(0), "target"}, nfs.MkNod: {h.root, "d", int(nfs.Pipe), mode(0)},
		nfs.Remove: {h.root, "file"}, nfs.Rename: {h.root, "file", h.root, "e"}, nfs.Link: {file, h.root, "f"},
		nfs.ReadDirPlus: {h.root, uint64(0), uint64(0), 512, 4096}, nfs.Commit: {file, uint64(0), 0},
	} {
		if args != nil {
			calls = append(calls, h.encode(nfs.Program, uint32(number), args...))
		}
	}
	return calls
}

func TestACallThatIsCutShortChangesNothing(t *testing.T) {
	onBothPaths(t, func(t *testing.T, s *site, h *host) {
		s.put("file", "data", 0o644)
		header := len(h.encode(nfs.Program, nfs.Null))
		for _, call := range sampleCalls(h) {
			for length := header; length < len(call); length++ {
				if _, err := h.exchange(call[:length]); !errors.Is(err, oncrpc.GarbageArguments) {
					t.Fatalf("%x cut to %d bytes: %v", call, length, err)
				}
			}
		}
		if entries, err := os.ReadDir(s.dir); err != nil || len(entries) != 1 {
			t.Errorf("the folder has %v, %v", entries, err)
		}
		h.expectContent(h.lookup("file"), "data")
	})
}

func TestRecords(t *testing.T) {
	s := newSite(t, "/dev/shm", millrace.Volume{NoRootSquash: true})
	s.put("file", "", 0o644)
	h, data := s.connect(), string(testbed.Bytes(1, 100_001))
	file := h.lookup("file")
	call := h.encode(nfs.Program, nfs.Write, file, uint64(0), len(data), nfs.Unstable, data)
	for _, fragment := range [][]byte{call[:7], nil, call[7:50_000]} {
		marked := record(fragment)
		marked[0] &^= 0x80
		_, err := h.Write(marked)
		must(t, err)
	}
	_, err := h.exchange(call[50_000:])
	must(t, err)
	h.expectContent(file, data)

	for want, call := range map[oncrpc.Outcome][]byte{oncrpc.NoProgram: h.encode(100227, 0), oncrpc.NoProcedure: h.encode(nfs.Program, 22)} {
		if _, err := h.exchange(call); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
	// More calls than may be unanswered, and more data than the connection's buffers hold.
	const many = 600
	flood := bytes.Repeat(record(h.encode(nfs.Program, nfs.Read, file, uint64(0), 512<<10)), many)
	go func() { _, _ = h.Write(flood) }() // a failure shows as missing replies
	for range many {
		_, err := h.receive()
		must(t, err)
	}
	_, err = h.Write([]byte{0xff, 0xff, 0xff, 0xff})
	if must(t, err); func() error { _, err := h.receive(); return err }() == nil {
		t.Error("a record of 2 GiB did not end the connection")
	}
}

func FuzzCall(f *testing.F) {
	s := newSite(f, "/dev/shm", millrace.Volume{})
	s.put("file", "data", 0o666)
	must(f, os.Chmod(s.dir, 0o777))
	h := s.connect()
	header := len(h.encode(nfs.Program, nfs.Null))
	for _, call := range sampleCalls(h) {
		f.Add(call[23], []byte(call[header+44:]))
	}
	root := h.root
	f.Fuzz(func(t *testing.T, number byte, args []byte) {
		h.TB = t
		for _, handle := range [][]byte{root, nil} {
			call := h.encode(nfs.Program, uint32(number))
			if handle != nil {
				call.Opaque(handle)
			}
			if _, err := h.exchange(append(call, args[:min(len(args), 64<<10)]...)); err != nil && !errors.Is(err, oncrpc.GarbageArguments) && !errors.Is(err, oncrpc.NoProcedure) {
				t.Fatal(err)
			}
		}
	})
}

// Reads of a large file in memory are sent from its mapping, which a truncation takes away.
func TestReadsRaceWithTruncation(t *testing.T) {
	s := newSite(t, "/dev/shm", millrace.Volume{NoRootSquash: true})
	const size, reads = 2 << 20, 16
	data := testbed.Bytes(4, size)
	for round := range 20 {
		s.put("file", string(data), 0o644)
		h, byHost := s.connect(), round%2 == 0
		h.XID = uint32(round << 16)
		file := h.lookup("file")
		calls := bytes.Repeat(record(h.encode(nfs.Program, nfs.Read, file, uint64(4096), 512<<10)), reads)
		if byHost {
			calls = slices.Concat(record(h.encode(nfs.Program, nfs.SetAttr, file, nfs.Settings{SetSize: true}, 0)), calls)
		}
		_, err := h.Write(calls)
		if must(t, err); !byHost {
			must(t, os.Truncate(s.path("file"), 0))
		}
		for range reads {
			r, err := h.receive()
			if err != nil && !byHost {
				break // the connection may end, but not the server
			}
			if must(t, err); len(r.Rest) > 1000 && !bytes.HasPrefix(data[4096:], r.Rest[104:]) {
				t.Fatal("wrong data")
			}
		}
	}
}
