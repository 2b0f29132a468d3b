package stream

import (
	"errors"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/reactor"
)

// MaxFrame is the most that a Receiver may wait for before it uses any. Longer payloads go through Expect.
const MaxFrame = 128 << 10

const (
	readSize = 256 << 10
	// readBudget bounds the input of one turn, for fairness.
	readBudget = 1 << 20
	// After a payload of bulkPayload or more, only bulkPeek bytes are read ahead: the next payload is
	// probably large too, and the kernel can copy it straight to its destination.
	bulkPayload = 24 << 10
	bulkPeek    = 256
)

var errFrameTooLong = errors.New("a frame exceeds the size limit")

type input struct {
	carry    []byte // input that the receiver has not used yet
	sink     []byte // what is left of the expected payload
	bulk     int    // reads left that peek rather than read ahead
	readIOVs [2]unix.Iovec
	readMsg  unix.Msghdr
}

// Expect sends the next len(dst) bytes of input to dst, and then calls Placed. Call it from Receive or
// Placed, with a slice that is not empty.
func (s *Stream) Expect(dst []byte) {
	s.sink = dst
	if len(dst) >= bulkPayload {
		s.bulk = 3
	}
}

// Pause stops input until Resume. Receive may call it and return 0, to see the same frame again then.
func (s *Stream) Pause() {
	s.paused = true
	s.rewatch()
}

// Resume undoes Pause, once the running handler has returned.
func (s *Stream) Resume() {
	if s.paused {
		s.loop.Defer((*resumer)(s))
	}
}

type resumer Stream

func (r *resumer) Run() {
	s := (*Stream)(r)
	if s.paused && s.cause == nil {
		s.paused = false
		s.parse(s.carry)
		s.rewatch()
	}
}

// Probe implements reactor.Prober.
func (s *Stream) Probe() bool {
	scratch := s.loop.Scratch(MaxFrame + 2*readSize)
	total := 0
	for total < readBudget && s.cause == nil && s.watching&reactor.Readable != 0 {
		kept := len(s.carry)
		ahead := scratch[kept : kept+readSize]
		if s.bulk > 0 && kept < bulkPeek {
			ahead = ahead[:bulkPeek]
		}
		room := len(s.sink) + len(ahead)
		n := s.read(ahead)
		if n == 0 {
			break
		}
		total += n
		s.bulk = max(s.bulk-1, 0)
		placed := min(n, len(s.sink))
		if placed > 0 {
			s.advanceSink(placed)
		}
		copy(scratch, s.carry)
		s.parse(scratch[:kept+n-placed])
		// Replies should leave before more is read, unless only a peek was asked for.
		if n < room || len(ahead) == readSize || s.Unsent() > 0 {
			break
		}
	}
	return total > 0 || s.cause != nil
}

// read fills the sink and then ahead. It returns 0 if there is nothing to read or the stream has failed.
func (s *Stream) read(ahead []byte) int {
	var n uintptr
	var errno unix.Errno
	if len(s.sink) == 0 {
		n, _, errno = unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(s.fd), uintptr(unsafe.Pointer(&ahead[0])), uintptr(len(ahead)), 0, 0, 0)
	} else {
		s.readIOVs = [2]unix.Iovec{iovec(s.sink), iovec(ahead)}
		s.readMsg.Iov = &s.readIOVs[0]
		s.readMsg.SetIovlen(len(s.readIOVs))
		n, _, errno = unix.RawSyscall(unix.SYS_RECVMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&s.readMsg)), 0)
		s.readIOVs[0].Base = nil
	}
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
	case errno != 0:
		s.Close(errno)
	case n == 0:
		s.Close(io.EOF)
	default:
		return int(n)
	}
	return 0
}

func (s *Stream) advanceSink(n int) {
	if s.sink = s.sink[n:]; len(s.sink) == 0 {
		s.sink = nil
		s.receiver.Placed()
	}
}

// parse feeds p to the receiver, and keeps what it leaves.
func (s *Stream) parse(p []byte) {
	for len(p) > 0 && s.cause == nil && !s.paused {
		if len(s.sink) > 0 {
			n := copy(s.sink, p)
			p = p[n:]
			s.advanceSink(n)
			continue
		}
		n := s.receiver.Receive(p)
		if n == 0 {
			if len(p) >= MaxFrame && !s.paused {
				s.Close(errFrameTooLong)
			}
			break
		}
		p = p[n:]
	}
	if s.settler != nil {
		s.settler.Settled()
	}
	s.carry = append(s.carry[:0], p...)
}

func iovec(p []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(p)}
	v.SetLen(len(p))
	return v
}
