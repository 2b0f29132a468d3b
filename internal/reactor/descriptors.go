package reactor

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Events is a set of conditions on a descriptor.
type Events uint32

// Errors and hang-ups are reported whether or not they were asked for.
const (
	Readable Events = unix.EPOLLIN
	Writable Events = unix.EPOLLOUT
	HungUp   Events = unix.EPOLLRDHUP | unix.EPOLLHUP | unix.EPOLLERR
	// OnlyNews makes a watch edge-triggered.
	OnlyNews Events = unix.EPOLLET
)

// Handler handles a descriptor's events, which are level-triggered.
type Handler interface{ Ready(Events) }

// Prober is a Handler that can try to read unprompted. While it is the only active descriptor a spinning
// loop probes it, which takes one system call per message instead of two.
type Prober interface {
	// Probe reports whether there was anything to read.
	Probe() bool
}

// HandlerFunc adapts a function to Handler.
type HandlerFunc func(Events)

// Ready calls f.
func (f HandlerFunc) Ready(e Events) { f(e) }

// probesPerCheck bounds how long other descriptors wait behind the probed one.
const probesPerCheck = 16

var wakeValue = [8]byte{1}

type watch struct {
	handler    Handler
	prober     Prober
	generation int32 // tells a reused descriptor from the one that an event was about
}

type descriptors struct {
	epollFD, wakeFD int
	watches         []watch // by descriptor
	events          [64]unix.EpollEvent
	lastFD          int32
	hot             Prober
	probes          int
}

func (d *descriptors) openDescriptors() (err error) {
	if d.epollFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	if d.wakeFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err == nil {
		// Edge-triggered, so that the counter need never be read.
		err = d.Watch(d.wakeFD, unix.EPOLLIN|unix.EPOLLET, HandlerFunc(func(Events) {}))
	}
	if err != nil {
		d.closeDescriptors()
	}
	return err
}

func (d *descriptors) closeDescriptors() {
	_ = unix.Close(d.wakeFD)
	_ = unix.Close(d.epollFD)
}

// Watch calls h while fd has any of the events.
func (d *descriptors) Watch(fd int, events Events, h Handler) error {
	if fd >= len(d.watches) {
		d.watches = append(d.watches, make([]watch, fd+1-len(d.watches))...)
	}
	w := &d.watches[fd]
	if err := d.control(unix.EPOLL_CTL_ADD, fd, events); err != nil {
		return err
	}
	w.handler = h
	w.prober, _ = h.(Prober)
	return nil
}

// Rewatch changes the events of a watched descriptor.
func (d *descriptors) Rewatch(fd int, events Events) error {
	return d.control(unix.EPOLL_CTL_MOD, fd, events)
}

// Unwatch forgets a watched descriptor. Call it before closing fd.
func (d *descriptors) Unwatch(fd int) {
	_ = unix.EpollCtl(d.epollFD, unix.EPOLL_CTL_DEL, fd, nil) // fails only if it is already gone
	d.watches[fd] = watch{generation: d.watches[fd].generation + 1}
	d.hot = nil
}

func (d *descriptors) control(op, fd int, events Events) error {
	event := unix.EpollEvent{Events: uint32(events), Fd: int32(fd), Pad: d.watches[fd].generation}
	if err := unix.EpollCtl(d.epollFD, op, fd, &event); err != nil {
		return fmt.Errorf("watch a descriptor: %w", err)
	}
	return nil
}

// waitDescriptors returns the number of events, which is 0 after an interruption: an early wake-up.
func (d *descriptors) waitDescriptors(milliseconds int, long bool) (n int) {
	if long {
		n = epollWaitWithoutP(uintptr(d.epollFD), uintptr(unsafe.Pointer(&d.events)), uintptr(len(d.events)), uintptr(milliseconds))
	} else {
		n, _ = unix.EpollWait(d.epollFD, d.events[:], milliseconds)
	}
	return max(n, 0)
}

func (l *Loop) checkDescriptors() bool {
	if l.hot != nil && l.probes < probesPerCheck {
		l.probes++
		if !l.hot.Probe() {
			return false
		}
		l.probes += probesPerCheck / 4
		l.settle()
		return true
	}
	l.probes = 0
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(l.epollFD),
		uintptr(unsafe.Pointer(&l.events[0])), uintptr(len(l.events)), 0, 0, 0)
	if errno != 0 || n == 0 {
		return false
	}
	l.dispatch(int(n))
	return true
}

func (l *Loop) dispatch(n int) {
	for _, event := range l.events[:n] {
		w := l.watches[event.Fd]
		if w.generation != event.Pad {
			continue
		}
		if l.hot = nil; event.Fd == l.lastFD {
			l.hot = w.prober
		}
		l.lastFD = event.Fd
		w.handler.Ready(Events(event.Events))
		l.settle()
	}
}
