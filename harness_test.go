package millrace_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// diskSchemes lists the URL schemes that serve disks.
func diskSchemes(t testing.TB) (schemes []string) {
	probe := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{{Source: "null:1M"}}})
	for _, endpoint := range probe.Endpoints() {
		schemes = append(schemes, endpoint.Scheme)
	}
	return schemes
}

// onEveryScheme runs a test once for each of diskSchemes.
func onEveryScheme(t *testing.T, test func(t *testing.T, scheme string)) {
	for _, scheme := range diskSchemes(t) {
		t.Run(scheme, func(t *testing.T) { test(t, scheme) })
	}
}

var nfsSchemes = []string{"nfs", "nfs+rdma"}

// onEveryProtocol is onEveryScheme, and NFS too. Its tests use fileVolume and fileURL.
func onEveryProtocol(t *testing.T, test func(t *testing.T, scheme string)) {
	onEveryScheme(t, test)
	for _, scheme := range nfsSchemes {
		t.Run(scheme, func(t *testing.T) { test(t, scheme) })
	}
}

func isNFS(scheme string) bool { return strings.HasPrefix(scheme, "nfs") }

// fileVolume serves a new file of 8 MiB as a disk, or for NFS its folder. That is in parent, or else on disk.
func fileVolume(t *testing.T, scheme, name, parent string) millrace.Volume {
	dir, err := os.MkdirTemp(parent, "millrace-test-")
	testbed.Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	path := sparseImage(t, filepath.Join(dir, "file"), 8<<20)
	if isNFS(scheme) {
		return millrace.Volume{Name: name, Source: dir, NoRootSquash: true}
	}
	return millrace.Volume{Name: name, Source: path}
}

// fileURL leads to the file of a fileVolume.
func fileURL(server *millrace.Server, scheme, name string) string {
	if isNFS(scheme) {
		return server.URL(scheme, name) + "/file"
	}
	return server.URL(scheme, name)
}

// sessionsOf lists the sessions of a volume's hosts.
func sessionsOf(server *millrace.Server, name string) (all []uint64) {
	for _, v := range server.Status().Volumes {
		for _, host := range v.Hosts {
			if v.Name == name {
				all = append(all, host.Session)
			}
		}
	}
	return all
}

// serveDisk serves one volume named disk, and returns its URL.
func serveDisk(t *testing.T, scheme string, v millrace.Volume) (*millrace.Server, string) {
	t.Helper()
	v.Name = "disk"
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{v}})
	return server, server.URL(scheme, v.Name)
}

// asSecondHost returns the URL for a reader beside a writer, which RNBD wants to be told.
func asSecondHost(url string) string {
	if strings.HasPrefix(url, "rnbd:") {
		return url + "?access_mode=ro"
	}
	return url
}

func mustWrite(t *testing.T, device *millrace.Device, data []byte, offset int64) {
	t.Helper()
	_, err := device.WriteAt(data, offset)
	testbed.Must(t, err)
}

func mustHold(t *testing.T, device *millrace.Device, want []byte, offset int64) {
	t.Helper()
	got := bytes.Repeat([]byte{0xee}, len(want))
	_, err := device.ReadAt(got, offset)
	testbed.Must(t, err)
	if !bytes.Equal(got, want) {
		t.Fatalf("the %d bytes at %d are not the expected ones", len(want), offset)
	}
}

func mustFailWith(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

// spyVolume is a user's own back end with only the required methods. A test can watch, stall or fail it.
type spyVolume struct {
	mu      sync.Mutex
	data    []byte
	durable []byte // as of the last flush
	// before, if set, runs ahead of each "read", "write" and "flush", and its error is theirs.
	before func(call string) error
}

func newSpyVolume(size int) *spyVolume {
	return &spyVolume{data: make([]byte, size), durable: make([]byte, size)}
}

func (v *spyVolume) intercept(before func(call string) error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.before = before
}

func (v *spyVolume) do(call string, action func()) error {
	v.mu.Lock()
	before := v.before
	v.mu.Unlock()
	if before != nil {
		if err := before(call); err != nil {
			return err
		}
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	action()
	return nil
}

func (v *spyVolume) Size() int64  { return int64(len(v.data)) }
func (v *spyVolume) Flush() error { return v.do("flush", func() { copy(v.durable, v.data) }) }

func (v *spyVolume) ReadAt(p []byte, offset int64) (n int, err error) {
	err = v.do("read", func() { n = copy(p, v.data[offset:]) })
	return n, err
}

func (v *spyVolume) WriteAt(p []byte, offset int64) (n int, err error) {
	err = v.do("write", func() { n = copy(v.data[offset:], p) })
	return n, err
}

func (v *spyVolume) survivesPowerCut(want []byte) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return bytes.HasPrefix(v.durable, want)
}

// stallFirst holds up the next call of a kind. Reached is closed when it arrives.
func (v *spyVolume) stallFirst(t *testing.T, kind string) (reached <-chan struct{}, resume func()) {
	arrived, released := make(chan struct{}), make(chan struct{})
	var first sync.Once
	v.intercept(func(call string) error {
		stall := false
		if call == kind {
			first.Do(func() { stall = true })
		}
		if stall {
			close(arrived)
			<-released
		}
		return nil
	})
	resume = sync.OnceFunc(func() { close(released) })
	t.Cleanup(resume)
	return arrived, resume
}

func inBackground(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func writeInBackground(device *millrace.Device, data []byte, offset int64) <-chan error {
	return inBackground(func() error {
		_, err := device.WriteAt(data, offset)
		return err
	})
}
