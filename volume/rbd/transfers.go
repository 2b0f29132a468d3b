package rbd

import (
	"sync"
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

// transfers is an image's asynchronous I/O. librbd queues what has finished and signals an eventfd, so that
// none of its threads ever calls into Go.
type transfers struct {
	image  handle // zero until there is a signal
	signal int

	mu        sync.Mutex // never held while librbd could wait
	all, free []*transfer
	finished  [reapBatch]handle
	arguments [3]uintptr
}

func (t *transfers) start(image handle) (err error) {
	if t.signal, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return err
	}
	t.image = image
	return check(lib.notifyOn(image, int32(t.signal), notifyByEventFD))
}

// close frees the descriptor, once librbd can no longer write to it.
func (t *transfers) close() {
	if t.image != 0 {
		_ = unix.Close(t.signal)
	}
}

// add records a transfer.
func (t *transfers) add(p []byte, reads bool, done volume.Completer) (x *transfer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.free) - 1; last >= 0 {
		x, t.free = t.free[last], t.free[:last]
	} else {
		x = &transfer{index: uintptr(len(t.all))}
		t.all = append(t.all, x)
	}
	x.data, x.reads, x.done = p, reads, done
	return x
}

func (t *transfers) submit(function native.Func, p []byte, offset int64, done volume.Completer) {
	x := t.add(p, function == lib.startRead, done)
	x.arguments = [5]uintptr{x.index, 0, uintptr(unsafe.Pointer(&x.completion))}
	lib.newCompletion.Call(x.arguments[:3]...) // it cannot fail
	x.arguments = [5]uintptr{t.image, uintptr(offset), uintptr(len(p)), uintptr(unsafe.Pointer(&p[0])), x.completion}
	function.Call(x.arguments[:]...) // failures come as completions
}

func (t *transfers) reap() {
	var count [8]byte
	if _, err := unix.Read(t.signal, count[:]); err != nil {
		return // another loop was first
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for n := reapBatch; n == reapBatch; {
		t.arguments = [3]uintptr{t.image, uintptr(unsafe.Pointer(&t.finished)), reapBatch}
		n = int(int32(lib.poll.Call(t.arguments[:]...)))
		for _, completion := range t.finished[:n] {
			t.finish(completion)
		}
	}
}

func (t *transfers) finish(completion handle) {
	t.arguments[0] = completion
	x, result := t.all[lib.argument.Call(t.arguments[:1]...)], int64(lib.result.Call(t.arguments[:1]...))
	lib.release.Call(t.arguments[:1]...)
	err := check(result)
	if err == nil && x.reads && result != int64(len(x.data)) {
		err = errShrunk
	}
	x.done.Finished(err)
	x.data, x.done, t.free = nil, nil, append(t.free, x)
}
