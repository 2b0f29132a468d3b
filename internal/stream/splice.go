package stream

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// minSplice is the least slice that is worth two system calls of its own.
const minSplice = 24 << 10

// Give is Lend for pages that will never change, although they may be unmapped. The kernel sends them
// without a copy.
func (s *Stream) Give(p []byte) {
	if len(p) >= minSplice {
		s.given.Push(len(s.iovs))
	}
	s.Lend(p)
}

// Queue sends p in the cheapest way that its owner's promises allow: see Give, Lend and Refer.
func (s *Stream) Queue(p []byte, lent, given bool) {
	switch {
	case given:
		s.Give(p)
	case lent:
		s.Lend(p)
	default:
		s.Refer(p)
	}
}

// nextGiven returns the index of the first unsent iov that may be spliced, or the number of iovs.
func (s *Stream) nextGiven() int {
	for s.given.Len() > 0 {
		if i := *s.given.At(0); i >= s.next {
			return i
		}
		s.given.Pop()
	}
	return len(s.iovs)
}

func (s *Stream) forgetGiven() {
	for s.given.Len() > 0 {
		s.given.Pop()
	}
}

// splice sends the start of the next iov. If the system does not allow that, it leaves the iov to send.
func (s *Stream) splice(flags uintptr) (int, unix.Errno) {
	out, in, ok := s.loop.Pipe()
	var taken uintptr
	errno := unix.EMFILE
	if ok {
		taken, _, errno = unix.RawSyscall6(unix.SYS_VMSPLICE, uintptr(in), uintptr(unsafe.Pointer(&s.iovs[s.next])), 1, unix.SPLICE_F_NONBLOCK, 0, 0)
	}
	if errno != 0 {
		s.forgetGiven()
		return 0, unix.EINTR
	}
	sent, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(out), 0, uintptr(s.fd), 0, taken, unix.SPLICE_F_NONBLOCK|flags)
	if sent != taken {
		s.loop.DiscardPipe()
		s.forgetGiven()
	}
	return int(sent), errno
}
