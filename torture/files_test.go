package torture

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// overwrite writes 32 KiB of new data, at one of several places.
func (h *host) overwrite(place int, fua bool) error {
	h.last++
	return h.run([]step{{op: millrace.Write, first: 64 * place, count: 64, stamp: h.last, fua: fua}})
}

func (h *host) flush() error { return h.run([]step{{op: millrace.Flush}}) }

// auditFile reads the file behind the server's back.
func (h *host) auditFile(path string) error {
	stored, err := os.ReadFile(path)
	if err == nil {
		err = h.model.read(0, stored)
	}
	h.model.flushed() // what it woke up with is on the medium
	return err
}

// Any sync covers the whole file, so each way to ask for one is the last before a cut of its own.
func TestPowerCutsUnderRealFiles(t *testing.T) {
	f := newFileSystem(t)
	var server *millrace.Server
	var hosts []*host
	for _, fua := range []bool{false, true} {
		server, hosts = f.serve(hosts)
		f.each(hosts, func(_ int, h *host) error {
			err := errors.Join(h.play(3), h.overwrite(0, fua))
			if !fua {
				err = errors.Join(err, h.flush())
			}
			return err
		})
		f.each(hosts, func(_ int, h *host) error { return h.overwrite(1, false) })
		f.cutPower(server, hosts)
		dropped := 0
		f.each(hosts, func(i int, h *host) error {
			err := h.auditFile(f.path(i))
			if !slices.Contains(h.model[64].now, h.last) {
				dropped++
			}
			return err
		})
		if dropped == 0 {
			t.Error("the cut lost no unsynced write, and so proves nothing")
		}
	}
}

// Linux reports a failed sync once, drops the data, and lets the next sync succeed.
func TestAFailedSyncOfARealFile(t *testing.T) {
	f := newFileSystem(t)
	server, hosts := f.serve(nil)
	// On NFS another host gets the error, so that only the verifier can tell the writer.
	unlucky := slices.Clone(hosts)
	for i, scheme := range f.schemes {
		if isNFS(scheme) {
			unlucky[i] = newHost().connect(t, urlOf(server, scheme, strconv.Itoa(i)), modes[0])
		}
	}
	mustNotFlush := func(_ int, h *host) error {
		if h.flush() == nil {
			return errors.New("a flush succeeded")
		}
		return nil
	}
	f.each(hosts, func(_ int, h *host) error { return h.overwrite(0, false) })
	f.setFailing(true)
	f.each(unlucky, mustNotFlush)
	f.setFailing(false)
	f.each(hosts, func(i int, h *host) error {
		if isNFS(f.schemes[i]) { // the client still has the data, and sends it again
			return errors.Join(unlucky[i].device.Close(), h.flush())
		}
		return mustNotFlush(i, h)
	})
	f.cutPower(server, hosts)
	f.each(hosts, func(i int, h *host) error { return h.auditFile(f.path(i)) })
}

func TestAFrozenFileSystemHoldsUpNoOther(t *testing.T) {
	f := newFileSystem(t)
	var others []millrace.Volume
	for i, scheme := range f.schemes {
		v, _ := file("/dev/shm", false)(t, scheme)
		v.Name = fmt.Sprint("other", i)
		others = append(others, v)
	}
	server, hosts := f.serve(nil, others...)
	writes := make([]chan error, len(hosts))
	func() {
		defer f.freeze()()
		for i, h := range hosts {
			writes[i] = make(chan error, 1)
			go func() { writes[i] <- h.overwrite(0, false) }()
		}
		f.each(hosts, func(i int, _ *host) error {
			return newHost().connect(t, urlOf(server, f.schemes[i], others[i].Name), modes[0]).overwrite(0, true)
		})
		if slices.ContainsFunc(writes, func(done chan error) bool { return len(done) > 0 }) {
			t.Error("a write was answered by a frozen file system")
		}
	}()
	f.each(hosts, func(i int, h *host) error { return errors.Join(<-writes[i], h.audit(), h.device.Close()) })
	testbed.Must(t, server.Close(t.Context()))
}
