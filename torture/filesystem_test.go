package torture

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// fileSystem is ext4 on a device of the device mapper, with a file for each scheme. Its faults reach the
// server's own system calls.
type fileSystem struct {
	*testing.T
	dir, table string
	schemes    []string
}

const mappedName = "millrace-torture"

func newFileSystem(t *testing.T) *fileSystem {
	if *scratch == "" {
		t.Skip("needs a device to overwrite: run lab/interop power")
	}
	f := &fileSystem{T: t, dir: t.TempDir(), table: "linear " + *scratch + " 0", schemes: allSchemes(t)}
	f.run("dmsetup", "create", mappedName, "--noudevsync", "--table", "0 262144 "+f.table)
	t.Cleanup(func() { f.run("dmsetup", "remove", mappedName, "--noudevsync") })
	f.run("dmsetup", "mknodes")
	f.run("mkfs.ext4", "-qF", "-b", "4096", "-E", "lazy_itable_init=0", "/dev/mapper/"+mappedName)
	f.mount()
	t.Cleanup(f.unmount)
	for i := range f.schemes {
		testbed.Must(t, os.Mkdir(filepath.Dir(f.path(i)), 0o700))
		testbed.Must(t, os.WriteFile(f.path(i), make([]byte, diskSize), 0o600))
	}
	f.unmount()
	f.mount()
	return f
}

func (f *fileSystem) run(name string, args ...string) {
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		f.Fatalf("%s %s: %v: %s", name, args, err, output)
	}
}

func (f *fileSystem) path(i int) string { return filepath.Join(f.dir, strconv.Itoa(i), fileName) }

// mount puts the periodic commit off, so that only a sync makes anything durable. It also does without ext4's
// background thread, which starts at a random time, and marks the file system as damaged if the device fails then.
func (f *fileSystem) mount() {
	testbed.Must(f, unix.Mount("/dev/mapper/"+mappedName, f.dir, "ext4", 0, "commit=3600,noinit_itable,no_prefetch_block_bitmaps"))
}

// unmount waits, since io_uring lets go of a file some time after its ring is closed.
func (f *fileSystem) unmount() {
	testbed.Eventually(f, "the file system is unmounted", func() bool { return unix.Unmount(f.dir, 0) == nil })
}

func (f *fileSystem) control(request uint, value int) {
	root, err := os.Open(f.dir)
	testbed.Must(f, err)
	testbed.Must(f, errors.Join(unix.IoctlSetPointerInt(int(root.Fd()), request, value), root.Close()))
}

// cutPower drops the page cache and the journal's open transaction, under a server that then ends.
func (f *fileSystem) cutPower(server *millrace.Server, hosts []*host) {
	const shutDown, withoutFlushing = 0x8004587d, 2
	f.control(shutDown, withoutFlushing)
	for _, h := range hosts {
		testbed.Must(f, h.device.Close())
		h.model.lostPower()
	}
	_ = server.Close(f.Context()) // the last flush fails
	f.unmount()
	f.mount()
}

// setFailing makes the device fail everything, or work again.
func (f *fileSystem) setFailing(failing bool) {
	f.run("dmsetup", "load", mappedName, "--table", "0 262144 "+map[bool]string{true: "error", false: f.table}[failing])
	f.run("dmsetup", "resume", mappedName, "--nolockfs", "--noudevsync")
}

// freeze makes every write wait.
func (f *fileSystem) freeze() (thaw func()) {
	const freezeRequest, thawRequest = 0xc0045877, 0xc0045878
	f.control(freezeRequest, 0)
	return func() { f.control(thawRequest, 0) }
}

// serve gives each scheme its file under the scheme's number, and connects a host to it.
func (f *fileSystem) serve(hosts []*host, others ...millrace.Volume) (*millrace.Server, []*host) {
	config := configFor(others...)
	for i, scheme := range f.schemes {
		config.Volumes = append(config.Volumes, fileVolume(scheme, strconv.Itoa(i), f.path(i)))
	}
	config.Ports, config.StateDir, config.Engine.Vectors = testbed.FreePorts(), f.TempDir(), 1
	server, err := millrace.Serve(f.Context(), config)
	testbed.Must(f, err)
	f.Cleanup(func() { _ = server.Close(context.Background()) }) // for a test that has failed
	for i, scheme := range f.schemes {
		if len(hosts) == i {
			hosts = append(hosts, newHost())
		}
		hosts[i].connect(f.T, urlOf(server, scheme, strconv.Itoa(i)), modes[0])
	}
	return server, hosts
}

// each runs a part of a test for every host in turn.
func (f *fileSystem) each(hosts []*host, part func(i int, h *host) error) {
	f.Helper()
	for i, h := range hosts {
		if err := part(i, h); err != nil {
			f.Error(fmt.Errorf("%s: %w", f.schemes[i], err))
		}
	}
}
