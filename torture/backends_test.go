package torture

import (
	"bytes"
	"crypto/rand"
	"errors"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/memory"
	_ "github.com/millrace-storage/millrace/volume/rbd"
)

// backEnd makes a volume named disk, and a function that reads it behind the server's back.
type backEnd struct {
	name   string
	isFile bool // so NFS can serve it
	create func(t *testing.T, scheme string) (v millrace.Volume, contents func() ([]byte, error))
}

func backEnds() []backEnd {
	if *ceph {
		return []backEnd{{"ceph", false, cephImage}}
	}
	inMemory := []backEnd{
		{"memory", false, own(func(t *testing.T) volume.Volume {
			v, err := memory.New(diskSize)
			testbed.Must(t, err)
			t.Cleanup(func() { _ = v.Close() })
			return v
		})},
		{"tmpfs", true, file("/dev/shm", false)},
	}
	if *card != "" { // which is emulated, and slow
		return inMemory
	}
	return append(inMemory,
		backEnd{"file", true, file("", false)}, backEnd{"direct", false, file("", true)},
		backEnd{"blocking", false, own(func(*testing.T) volume.Volume { return newDrive() })},
		backEnd{"asynchronous", false, own(newAsynchronous)})
}

func own(create func(*testing.T) volume.Volume) func(*testing.T, string) (millrace.Volume, func() ([]byte, error)) {
	return func(t *testing.T, _ string) (millrace.Volume, func() ([]byte, error)) {
		v := create(t)
		return millrace.Volume{Name: "disk", Backend: v}, func() ([]byte, error) {
			data := make([]byte, diskSize)
			_, err := v.ReadAt(data, 0)
			return data, err
		}
	}
}

func file(parent string, direct bool) func(*testing.T, string) (millrace.Volume, func() ([]byte, error)) {
	return func(t *testing.T, scheme string) (millrace.Volume, func() ([]byte, error)) {
		dir, err := os.MkdirTemp(parent, "millrace-torture-")
		testbed.Must(t, err)
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
		path, err := createFile(dir)
		testbed.Must(t, err)
		v := fileVolume(scheme, "disk", path)
		v.Direct = direct
		return v, func() ([]byte, error) { return os.ReadFile(path) }
	}
}

func cephImage(t *testing.T, _ string) (millrace.Volume, func() ([]byte, error)) {
	name := "rbd/" + rand.Text()
	testbed.Must(t, exec.Command("rbd", "create", "--size", "2M", "--object-size", "256K", name).Run())
	return millrace.Volume{Name: "disk", Source: "rbd:" + name}, func() ([]byte, error) { return exec.Command("rbd", "export", name, "-").Output() }
}

var errNoPower = errors.New("the drive has no power")

// drive is a back end with only the required methods, a volatile cache, and faults.
type drive struct {
	// fault, if set, runs before each read and write. After an error, half of a write has happened.
	fault     func(writing bool) error
	neverSync bool

	mu            sync.Mutex
	cache, medium []byte
	callsLeft     int // until the power fails; negative for never
}

func newDrive() *drive {
	return &drive{cache: make([]byte, diskSize), medium: make([]byte, diskSize), callsLeft: -1}
}

func (d *drive) Size() int64 { return diskSize }

func (d *drive) powered(action func()) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.callsLeft == 0 {
		return errNoPower
	}
	d.callsLeft--
	action()
	return nil
}

func (d *drive) ReadAt(p []byte, offset int64) (n int, err error) {
	if d.fault != nil {
		if err := d.fault(false); err != nil {
			return 0, err
		}
	}
	err = d.powered(func() { n = copy(p, d.cache[offset:]) })
	return n, err
}

func (d *drive) WriteAt(p []byte, offset int64) (n int, err error) {
	if d.fault != nil {
		if err = d.fault(true); err != nil {
			p = p[:len(p)/2&^(blockSize-1)]
		}
	}
	err = errors.Join(err, d.powered(func() { n = copy(d.cache[offset:], p) }))
	return n, err
}

func (d *drive) Flush() error {
	return d.powered(func() {
		if !d.neverSync {
			copy(d.medium, d.cache)
		}
	})
}

// afterPowerCut returns the drive as it comes back: with what was synced, and a share of the other blocks.
func (d *drive) afterPowerCut(share float64, random *mathrand.Rand) *drive {
	for at := 0; at < diskSize; at += blockSize {
		if random.Float64() < share {
			copy(d.medium[at:at+blockSize], d.cache[at:])
		}
	}
	return &drive{cache: bytes.Clone(d.medium), medium: d.medium, callsLeft: -1, neverSync: d.neverSync}
}

// asynchronous is a volume.Starter whose transfers end in any order.
type asynchronous struct {
	*drive
	signal int
	ended  chan func()
}

func newAsynchronous(t *testing.T) volume.Volume {
	signal, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	testbed.Must(t, err)
	a := &asynchronous{newDrive(), signal, make(chan func(), 1<<12)}
	t.Cleanup(func() { _ = a.powered(func() { _ = unix.Close(signal) }) })
	return a
}

func (a *asynchronous) start(transfer func([]byte, int64) (int, error), p []byte, offset int64, done volume.Completer) {
	go func() {
		_, err := transfer(p, offset)
		_ = a.powered(func() { // under the lock, so that the descriptor is not closed meanwhile
			a.ended <- func() { done.Finished(err) }
			_, _ = unix.Write(a.signal, []byte{1, 7: 0})
		})
	}()
}

func (a *asynchronous) StartRead(p []byte, offset int64, done volume.Completer) {
	a.start(a.ReadAt, p, offset, done)
}

func (a *asynchronous) StartWrite(p []byte, offset int64, done volume.Completer) {
	a.start(a.WriteAt, p, offset, done)
}

func (a *asynchronous) Signal() int { return a.signal }

func (a *asynchronous) Reap() {
	_, _ = unix.Read(a.signal, make([]byte, 8)) // another loop may have been first
	for {
		select {
		case report := <-a.ended:
			report()
		default:
			return
		}
	}
}
