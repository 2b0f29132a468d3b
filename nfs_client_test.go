package millrace_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/load"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/internal/transfer"
)

// nfsShare is a served folder, and one scheme's way to it.
type nfsShare struct {
	*testing.T
	dir, url string
	config   millrace.Config
	server   *millrace.Server
}

func onNFS(t *testing.T, test func(*nfsShare)) {
	for _, scheme := range nfsSchemes {
		t.Run(scheme, func(t *testing.T) { test(newNFSShare(t, scheme, t.TempDir())) })
	}
}

func newNFSShare(t *testing.T, scheme, dir string) *nfsShare {
	s := &nfsShare{T: t, dir: dir}
	s.config = millrace.Config{StateDir: t.TempDir(), Volumes: []millrace.Volume{{Name: "share", Source: s.dir, NoRootSquash: true}}}
	s.server = testbed.Serve(t, s.config)
	s.url = s.server.URL(scheme, "share")
	u, err := url.Parse(s.url)
	testbed.Must(t, err)
	s.config.Ports = testbed.FreePorts()
	s.config.Ports[scheme], _ = strconv.Atoi(u.Port())
	return s
}

func (s *nfsShare) put(name string, data []byte) {
	name = filepath.Join(s.dir, name)
	testbed.Must(s, errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, data, 0o644)))
}

func (s *nfsShare) expect(name string, want []byte) {
	s.Helper()
	if got, err := os.ReadFile(filepath.Join(s.dir, name)); err != nil || !bytes.Equal(got, want) {
		s.Errorf("%q has %d bytes that are not the %d expected: %v", name, len(got), len(want), err)
	}
}

// crash restarts the server, and empties a file meanwhile, as the loss of a page cache would.
func (s *nfsShare) crash(name string) {
	testbed.Must(s, errors.Join(s.server.Close(s.Context()), os.Truncate(filepath.Join(s.dir, name), 0)))
	s.server = testbed.Serve(s, s.config)
}

func (s *nfsShare) open(url string) *millrace.FS {
	folder, err := millrace.OpenFS(s.Context(), url)
	testbed.Must(s, err)
	s.Cleanup(func() { _ = folder.Close() })
	return folder
}

func TestNFSIsAnFS(t *testing.T) {
	onNFS(t, func(s *nfsShare) {
		names := []string{"empty", "a b/é日本", "a b/deep/" + strings.Repeat("x", 255)}
		for i, name := range names {
			s.put(name, testbed.Bytes(1, i*301))
		}
		testbed.Must(s, errors.Join(os.Symlink("a b/é日本", s.dir+"/link"), os.Symlink("../empty", s.dir+"/a b/up")))
		testbed.Must(s, fstest.TestFS(s.open(s.url), names...))
		if _, err := s.open(s.url + "/a%20b").Open("up"); err == nil {
			s.Error("a symbolic link led out of the folder")
		}
		if _, err := millrace.OpenFS(s.Context(), s.url+"/none"); !errors.Is(err, fs.ErrNotExist) || !errors.Is(err, millrace.ErrNotFound) {
			s.Error(err)
		}
		if offers, err := millrace.List(s.Context(), s.url); err != nil || len(offers) != 1 || offers[0].FullName != "/share" {
			s.Error(offers, err)
		}
	})
}

func TestNFSFileAsADevice(t *testing.T) {
	onNFS(t, func(s *nfsShare) {
		s.put("file", nil)
		device := testbed.Open(s, s.url+"/file?nr_io_queues=2")
		var want []byte
		for _, size := range []int{1, 4096, 4097, 4700, 5000, 30_001, 512 << 10, 20<<20 + 3} { // inline, in chunks, and more than the journal holds
			data, back := testbed.Bytes(uint64(size), size), make([]byte, size)
			_, err := device.WriteAt(data, int64(len(want)))
			testbed.Must(s, err)
			if _, err := device.ReadAt(back, int64(len(want))); err != nil || !bytes.Equal(back, data) {
				s.Fatalf("%d bytes: %v", size, err)
			}
			want = append(want, data...)
		}
		testbed.Must(s, device.Flush(s.Context()))
		s.expect("file", want)
		testbed.Must(s, os.Truncate(s.dir+"/file", 10))
		if _, err := device.ReadAt(make([]byte, 20), 0); !errors.Is(err, millrace.ErrOutOfRange) {
			s.Errorf("reading what was cut off: %v", err)
		}
	})
}

func TestNFSLosesNoWriteWhenTheServerCrashes(t *testing.T) {
	onNFS(t, func(s *nfsShare) {
		s.put("file", nil)
		device, want := testbed.Open(s, s.url+"/file?nr_io_queues=2"), make([]byte, 300*100+50)
		for i := range 300 { // each overlaps the one before
			data := testbed.Bytes(uint64(i), 150)
			_, err := device.WriteAt(data, int64(i*100))
			testbed.Must(s, err)
			copy(want[i*100:], data)
		}
		file, err := s.open(s.url).Create("other", 0o644)
		testbed.Must(s, err)
		_, err = file.WriteAt([]byte("data"), 0)
		testbed.Must(s, err)
		s.crash("file")
		testbed.Must(s, device.Flush(s.Context()))
		s.expect("file", want)
		if err := file.Sync(); !errors.Is(err, millrace.ErrWritesLost) {
			s.Errorf("a File's Sync gave %v", err)
		}
	})
}

func TestNFSRidesOutCutConnections(t *testing.T) {
	onNFS(t, func(s *nfsShare) {
		s.put("file", make([]byte, 1<<20))
		relay := testbed.NewRelay(s, s.url)
		folder := s.open(relay.URL)
		for i := range 12 { // the cut moves through the call and its reply
			relay.CutAfter(int64(40 * i))
			testbed.Must(s, folder.Mkdir(fmt.Sprint(i), 0o755))
			relay.CutAfter(-1)
		}
		device := testbed.Open(s, relay.URL+"/file")
		queue, err := device.Queue(0)
		testbed.Must(s, err)
		relay.CutAfter(300_000)
		job := load.Job{Pattern: "randrw", BlockSize: 16 << 10, Depth: 32, Time: 100 * time.Millisecond, Verify: true}
		result, err := load.Run(s.Context(), device.Info(), []*millrace.Queue{queue}, job)
		testbed.Must(s, errors.Join(err, result.FirstError))
	})
}

func TestNFSCopiesFilesAndTrees(t *testing.T) {
	onNFS(t, func(s *nfsShare) {
		local := &nfsShare{T: s.T, dir: s.TempDir()}
		cp := func(from, to string, force bool) error {
			return transfer.Copy(s.Context(), new(millrace.Client), from, to, transfer.Options{Force: force})
		}
		files := map[string][]byte{
			"empty": nil, "\xff\xfe/a b": []byte("x"), "é/" + strings.Repeat("y", 255): testbed.Bytes(1, 1<<20+1),
			"sparse": append(testbed.Bytes(2, 10), make([]byte, 256<<10-10)...),
		}
		for name, data := range files {
			local.put("tree/"+name, data)
		}
		target := strings.Repeat("z/", 2047)
		testbed.Must(s, errors.Join(os.Symlink(target, local.dir+"/tree/link"), os.Chmod(local.dir+"/tree/sparse", 0o500)))
		testbed.Must(s, errors.Join(cp(local.dir+"/tree", s.url, false), cp(s.url+"/tree", s.url+"/tree/again", false), cp(s.url+"/tree/again", local.dir+"/back", false)))
		for name, data := range files {
			local.expect("back/"+name, data)
		}
		got, _ := os.Readlink(local.dir + "/back/link")
		if info, err := os.Stat(local.dir + "/back/sparse"); err != nil || info.Mode() != 0o500 || got != target {
			s.Errorf("permissions or a link were lost: %v, %v", info, err)
		}

		local.put("tree/empty", []byte("new"))
		local.put("tree/added", nil)
		for _, from := range []string{"/tree", "/tree/empty"} {
			if err := cp(local.dir+from, s.url+filepath.Dir(from), false); err == nil || !strings.Contains(err.Error(), "--force") {
				s.Errorf("overwriting gave %v", err)
			}
		}
		if _, err := os.Stat(s.dir + "/tree/added"); err == nil {
			s.Error("a refused copy wrote something")
		}
		s.expect("tree/empty", nil)
		testbed.Must(s, errors.Join(cp(local.dir+"/tree", s.url, true), cp(s.url+"/tree/empty", s.url+"/single", false), cp(s.url+"/single", local.dir, false)))
		local.expect("single", []byte("new"))
	})
}

func TestNFSIOAllocatesNothing(t *testing.T) {
	memory, err := os.MkdirTemp("/dev/shm", "millrace-test-")
	testbed.Must(t, err)
	defer os.RemoveAll(memory)
	for _, scheme := range nfsSchemes {
		for _, dir := range []string{memory, t.TempDir()} {
			s := newNFSShare(t, scheme, dir)
			s.put("file", make([]byte, 32<<10))
			queue, err := testbed.Open(t, s.url+"/file").Queue(0)
			testbed.Must(t, err)
			requests := []*millrace.Request{{Data: make([]byte, 4096)}, {Data: make([]byte, 32<<10)}, {Op: millrace.Write, Data: make([]byte, 4096)}}
			done := make([]*millrace.Request, len(requests))
			if n := testing.AllocsPerRun(500, func() {
				for _, r := range requests {
					queue.Submit(r)
				}
				for queue.Outstanding() > 0 {
					_, _ = queue.Wait(t.Context(), done)
				}
			}); n > 0 || errors.Join(requests[0].Err, requests[1].Err, requests[2].Err) != nil {
				t.Errorf("%s in %s: %v allocations, or a failure", scheme, dir, n)
			}
		}
	}
}
