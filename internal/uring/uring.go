// Package uring is the part of io_uring that an event loop needs: batched submission and polled
// completion. A ring belongs to one loop, and is used only on it.
package uring

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// Operation codes from linux/io_uring.h.
const (
	OpRead    = 22
	OpWrite   = 23
	OpCommand = 46
)

const (
	enterGetEvents    = 1 << 0
	setupSQE128       = 1 << 10
	featureSingleMmap = 1 << 0
	featureNoDrop     = 1 << 1
	featureRWCurPos   = 1 << 3 // arrived together with OpRead and OpWrite
	offsetSQEs        = 0x10000000
	pollBudget        = 256
	// earlySubmit is the batch size at which entries leave without waiting for the handler to return, so that the
	// device works on one batch while the next is made.
	earlySubmit = 4
)

// Entry is struct io_uring_sqe. In a wide ring, Command continues for another 64 bytes.
type Entry struct {
	Op       uint8
	Flags    uint8
	Priority uint16
	FD       int32
	Offset   uint64 // the command's code for OpCommand
	Address  uint64
	Length   uint32
	OpFlags  uint32
	userData uint64
	_        [8]byte
	Command  [16]byte
}

// SetBuffer points the entry at p, which must be off the Go heap or stay reachable until completion.
func (e *Entry) SetBuffer(p []byte) {
	e.Address, e.Length = AddressOf(p), uint32(len(p))
}

// AddressOf returns p's address as the kernel takes it.
func AddressOf(p []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(p)))) }

// WideCommand returns the 80 command bytes of an entry of a wide ring.
func (e *Entry) WideCommand() *[80]byte { return (*[80]byte)(unsafe.Pointer(&e.Command)) }

// Completer receives an operation's result: a count, or a negated errno.
type Completer interface{ Completed(result int32) }

type completion struct {
	userData uint64
	result   int32
	_        uint32
}

type params struct {
	sqEntries, cqEntries, flags, _, _, features uint32
	_                                           [4]uint32
	sq                                          struct{ head, tail, mask, entries, flags, dropped, array, _, _, _ uint32 }
	cq                                          struct{ head, tail, mask, entries, overflow, cqes, flags, _, _, _ uint32 }
}

// Ring is one io_uring.
type Ring struct {
	loop        *reactor.Loop
	fd          int
	rings, sqes []byte
	entrySize   uint32

	sqTail, cqHead, cqTail *atomic.Uint32
	sqMask                 uint32
	completions            []completion

	tail, unsubmitted uint32
	scheduled         bool
	retry             reactor.Timer
	owners            fifo.Table[Completer]
}

// New sets up a ring for the given number of operations at once, a power of two. A wide ring has 128-byte
// entries. Without a loop, the caller uses Enter and Poll instead, on one goroutine.
func New(loop *reactor.Loop, entries uint32, wide bool) (*Ring, error) {
	r := &Ring{loop: loop, entrySize: 64}
	var p params
	if wide {
		p.flags, r.entrySize = setupSQE128, 128
	}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(entries), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, fmt.Errorf("set up io_uring: %w", errno)
	}
	r.fd = int(fd)
	err := r.mapRings(&p)
	if err == nil && loop != nil {
		err = loop.Watch(r.fd, reactor.Readable, reactor.HandlerFunc(func(reactor.Events) {}))
	}
	if err != nil {
		r.release()
		return nil, fmt.Errorf("set up io_uring: %w", err)
	}
	if loop != nil {
		loop.AddPoller(r)
	}
	return r, nil
}

func (r *Ring) mapRings(p *params) (err error) {
	const needed = featureSingleMmap | featureNoDrop | featureRWCurPos
	if p.features&needed != needed {
		return errors.New("the kernel is older than 5.6")
	}
	const access, sharing = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	size := max(p.sq.array+4*p.sqEntries, p.cq.cqes+uint32(unsafe.Sizeof(completion{}))*p.cqEntries)
	if r.rings, err = unix.Mmap(r.fd, 0, int(size), access, sharing); err != nil {
		return err
	}
	if r.sqes, err = unix.Mmap(r.fd, offsetSQEs, int(r.entrySize*p.sqEntries), access, sharing); err != nil {
		return err
	}
	word := func(offset uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.rings[offset])) }
	r.sqTail, r.cqHead, r.cqTail, r.sqMask = word(p.sq.tail), word(p.cq.head), word(p.cq.tail), p.sqEntries-1
	r.completions = unsafe.Slice((*completion)(unsafe.Pointer(&r.rings[p.cq.cqes])), p.cqEntries)
	for i := range p.sqEntries {
		word(p.sq.array + 4*i).Store(i)
	}
	return nil
}

// Close releases the ring. The kernel cancels what is in flight, and no completer is called.
func (r *Ring) Close() {
	if r.loop != nil {
		r.loop.RemovePoller(r)
		r.loop.StopTimer(&r.retry)
		r.loop.Unwatch(r.fd)
	}
	r.unsubmitted, r.completions = 0, nil
	r.release()
}

func (r *Ring) release() {
	_ = unix.Munmap(r.sqes)
	_ = unix.Munmap(r.rings)
	_ = unix.Close(r.fd)
}

// Next returns a cleared entry to fill, or nil if the ring is full. It is submitted when the running
// handler returns, or by a later Next.
func (r *Ring) Next(owner Completer) *Entry {
	if r.owners.Taken() > int(r.sqMask) {
		return nil
	}
	if r.unsubmitted >= earlySubmit && r.loop != nil {
		_, _ = r.enter(0) // the submitter retries what fails here
	}
	slot, item := r.owners.Take()
	*item = owner
	raw := r.sqes[(r.tail&r.sqMask)*r.entrySize:][:r.entrySize]
	clear(raw)
	entry := (*Entry)(unsafe.Pointer(&raw[0]))
	entry.userData = uint64(slot)
	r.tail++
	r.unsubmitted++
	if !r.scheduled && r.loop != nil {
		r.scheduled = true
		r.loop.Defer((*submitter)(r))
	}
	return entry
}

type submitter Ring

func (s *submitter) Run() {
	r := (*Ring)(s)
	r.scheduled = false
	for r.unsubmitted > 0 {
		if n, errno := r.enter(0); errno != 0 || n == 0 { // the kernel is short of memory for now
			r.loop.StartTimer(&r.retry, time.Millisecond, s)
			return
		}
	}
}

func (r *Ring) enter(flags uintptr) (submitted uint32, errno unix.Errno) {
	r.sqTail.Store(r.tail)
	n, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(r.unsubmitted), flags&enterGetEvents, flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	r.unsubmitted -= uint32(n)
	return uint32(n), 0
}

// Enter submits the entries of a ring that has no loop. With wait it blocks until there is a completion, or a signal.
func (r *Ring) Enter(wait bool) error {
	var flags uintptr
	if wait {
		flags = enterGetEvents
	}
	for first := wait; first || r.unsubmitted > 0; first = false {
		switch _, errno := r.enter(flags); errno {
		case 0, unix.EINTR:
		case unix.EAGAIN:
			time.Sleep(time.Millisecond)
		default:
			return fmt.Errorf("enter io_uring: %w", errno)
		}
	}
	return nil
}

// Descriptor is readable whenever the ring has completions.
func (r *Ring) Descriptor() int { return r.fd }

// Poll implements reactor.Poller.
func (r *Ring) Poll() bool {
	handled := 0
	for ; handled < pollBudget && r.completions != nil; handled++ {
		head := r.cqHead.Load()
		if head == r.cqTail.Load() {
			break
		}
		c := r.completions[int(head)&(len(r.completions)-1)]
		r.cqHead.Store(head + 1)
		r.owners.Remove(int(c.userData)).Completed(c.result)
	}
	return handled > 0
}

// Arm implements reactor.Poller. The ring's descriptor is readable whenever it has completions.
func (r *Ring) Arm() {}
