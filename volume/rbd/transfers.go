package rbd

import (
	"io"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/volume"
)

const (
	notifyByEventFD = 2
	reapBatch       = 64
)

// transfer is a read or write that librbd has. It keeps the buffer alive, and owns the memory that the
// calls need, so that they allocate nothing.
type transfer struct {
	index      uintptr
	data       []byte
	reads      bool
	done       volume.Completer
	completion handle
	arguments  [5]uintptr
}

// transfers is an image's asynchronous I/O. librbd queues what has finished and signals a descriptor, and one
// goroutine reaps it in batches, so that no thread of librbd's ever calls into Go.
type transfers struct {
	image  handle
	signal *os.File
	reaper sync.WaitGroup

	mu        sync.Mutex
	all, free []*transfer

	finished  [reapBatch]handle // the reaper's
	arguments [3]uintptr
}

func (t *transfers) start(image handle) error {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return err
	}
	t.image, t.signal = image, os.NewFile(uintptr(fd), "librbd completions")
	t.reaper.Go(t.reap)
	return check(lib.notifyOn(image, int32(fd), notifyByEventFD))
}

// stop ends the reaper, before the image is closed.
func (t *transfers) stop() {
	if t.signal != nil {
		_ = t.signal.SetReadDeadline(time.Unix(1, 0)) // an eventfd has deadlines
		t.reaper.Wait()
	}
}

// close frees the descriptor, once librbd can no longer write to it.
func (t *transfers) close() {
	if t.signal != nil {
		_ = t.signal.Close()
	}
}

func (t *transfers) get() *transfer {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.free) - 1; last >= 0 {
		x := t.free[last]
		t.free = t.free[:last]
		return x
	}
	t.all = append(t.all, &transfer{index: uintptr(len(t.all))})
	return t.all[len(t.all)-1]
}

func (t *transfers) submit(function native.Func, p []byte, offset int64, done volume.Completer) {
	x := t.get()
	x.arguments = [5]uintptr{x.index, 0, uintptr(unsafe.Pointer(&x.completion))}
	lib.newCompletion.Call(x.arguments[:3]...) // it cannot fail
	x.arguments = [5]uintptr{t.image, uintptr(offset), uintptr(len(p)), uintptr(unsafe.Pointer(&p[0])), x.completion}
	t.mu.Lock() // for the reaper, since Go knows nothing of the order that librbd gives
	x.data, x.reads, x.done = p, function == lib.startRead, done
	t.mu.Unlock()
	function.Call(x.arguments[:]...) // failures come as completions
}

func (t *transfers) reap() {
	var count [8]byte
	for {
		if _, err := t.signal.Read(count[:]); err != nil {
			return
		}
		for n := reapBatch; n == reapBatch; {
			t.arguments = [3]uintptr{t.image, uintptr(unsafe.Pointer(&t.finished)), reapBatch}
			n = int(int32(lib.poll.Call(t.arguments[:]...)))
			for _, completion := range t.finished[:n] {
				t.finish(completion)
			}
		}
	}
}

func (t *transfers) finish(completion handle) {
	t.arguments[0] = completion
	index, result := lib.argument.Call(t.arguments[:1]...), int64(lib.result.Call(t.arguments[:1]...))
	lib.release.Call(t.arguments[:1]...)

	t.mu.Lock()
	x := t.all[index]
	done, err := x.done, check(result)
	if err == nil && x.reads && result != int64(len(x.data)) {
		err = io.ErrUnexpectedEOF
	}
	x.data, x.done, t.free = nil, nil, append(t.free, x)
	t.mu.Unlock()
	done.Finished(err)
}
