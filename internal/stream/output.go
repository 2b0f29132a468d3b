package stream

import (
	"bytes"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/reactor"
)

const (
	// A full batch leaves without waiting for the handler to return. Large ones save system calls, but what is lent
	// in one must be copied if the socket is full, so a peer earns them by taking steadyBytes without that.
	smallBatch, largeBatch = 256 << 10, 1 << 20
	steadyBytes            = 16 << 20
	// Slices up to copyLimit are cheaper to copy than to gather.
	copyLimit = 256
	maxIOVs   = 1024
	minArena  = 512
	maxArena  = 64 << 10
)

type notification struct {
	position uint64
	task     reactor.Task
}

type output struct {
	iovs     []unix.Iovec
	next     int             // the first of iovs that is not wholly sent
	volatile []int           // indexes of iovs whose memory is only lent
	given    fifo.Queue[int] // those among them that may be spliced

	arena     []byte // copied bytes; iovs point into it
	spare     []byte // the previous arena, reusable once spareBusy bytes are sent
	spareBusy uint64
	extending bool // the last iov ends where the arena does

	queued, sent  uint64
	blockedAt     uint64 // sent, when the socket was last full
	notifications fifo.Queue[notification]
	writeMsg      unix.Msghdr

	scheduled bool
	blocked   bool // the socket is full
	corked    bool
	stall     reactor.Timer
	stallMark uint64
}

// Queued returns the position after the last byte queued.
func (s *Stream) Queued() uint64 { return s.queued }

// Sent returns the position after the last byte that the kernel has taken.
func (s *Stream) Sent() uint64 { return s.sent }

// Unsent returns the bytes waiting for the kernel.
func (s *Stream) Unsent() int { return int(s.queued - s.sent) }

// Congested reports that output is backing up, so that Lend would end in a copy.
func (s *Stream) Congested() bool { return s.blocked || s.corked }

// Cork holds all output back, or releases it.
func (s *Stream) Cork(hold bool) {
	s.corked = hold
	s.scheduleFlush()
}

// Append queues n bytes, n > 0, which the caller must fill completely before any other call on s.
func (s *Stream) Append(n int) []byte {
	if unsent := s.queued - s.sent; unsent >= largeBatch || unsent >= smallBatch && s.sent-s.blockedAt < steadyBytes {
		s.write(true)
	}
	used := len(s.arena)
	if used+n > cap(s.arena) {
		s.replaceArena(n)
		used = 0
	}
	s.arena = s.arena[:used+n]
	p := s.arena[used:]
	if s.extending {
		last := &s.iovs[len(s.iovs)-1]
		last.SetLen(int(last.Len) + n)
	} else {
		s.iovs = append(s.iovs, iovec(p))
		s.extending = true
	}
	s.queued += uint64(n)
	s.scheduleFlush()
	return p
}

func (s *Stream) replaceArena(need int) {
	size := max(need, min(2*cap(s.arena), maxArena), minArena)
	next := s.spare[:0]
	if cap(next) < size || s.sent < s.spareBusy {
		next = make([]byte, 0, size)
	}
	s.spare, s.spareBusy = s.arena, s.queued
	s.arena, s.extending = next, false
}

// Copy queues a copy of p.
func (s *Stream) Copy(p []byte) {
	if len(p) > 0 {
		copy(s.Append(len(p)), p)
	}
}

// Refer queues p itself. It must stay unchanged until a later Notify has fired.
func (s *Stream) Refer(p []byte) {
	if len(p) <= copyLimit {
		s.Copy(p)
		return
	}
	s.gather(p)
}

// Lend queues p, which stays unchanged only until the loop's AfterFlush tasks run. Whatever the kernel has
// not taken by then is copied.
func (s *Stream) Lend(p []byte) {
	if len(p) > 0 {
		s.volatile = append(s.volatile, len(s.iovs))
		s.gather(p)
	}
}

func (s *Stream) gather(p []byte) {
	s.iovs = append(s.iovs, iovec(p))
	s.extending = false
	s.queued += uint64(len(p))
	s.scheduleFlush()
}

// Notify runs task once the kernel has taken everything queued so far, or the stream has closed. It never
// runs it during the call.
func (s *Stream) Notify(task reactor.Task) {
	s.notifications.Push(notification{s.queued, task})
	s.scheduleFlush()
}

func (s *Stream) scheduleFlush() {
	if !s.scheduled {
		s.scheduled = true
		s.loop.Defer((*flusher)(s))
	}
}

type flusher Stream

func (f *flusher) Run() {
	s := (*Stream)(f)
	s.scheduled = false
	if s.closed {
		s.dropOutput()
		return
	}
	s.write(false)
	if s.cause != nil {
		s.finish()
		return
	}
	if s.sent != s.queued {
		s.keepBacklog()
	}
	s.rewatch()
	for s.notifications.Len() > 0 && s.notifications.At(0).position <= s.sent {
		s.notifications.Pop().task.Run()
	}
}

func (s *Stream) dropOutput() {
	s.sent = s.queued
	s.reset()
	for s.notifications.Len() > 0 {
		s.notifications.Pop().task.Run()
	}
}

func (s *Stream) reset() {
	clear(s.iovs)
	s.forgetGiven()
	s.iovs, s.next, s.volatile = s.iovs[:0], 0, s.volatile[:0]
	s.arena, s.extending = s.arena[:0], false
}

// write gives the kernel as much as it takes. It calls nobody back. If more is to come, the kernel holds
// back a last segment that is not full.
func (s *Stream) write(more bool) {
	for s.sent != s.queued && !s.blocked && !s.corked && !s.closed {
		n, errno := s.send(more)
		switch errno {
		case 0:
			s.advance(n)
		case unix.EINTR:
		case unix.EAGAIN:
			s.blocked, s.blockedAt = true, s.sent
		default:
			s.corked = true
			s.Close(errno)
		}
	}
}

// send makes one attempt, up to the next pages that are given.
func (s *Stream) send(more bool) (int, unix.Errno) {
	batch := s.iovs[s.next:min(s.nextGiven(), s.next+maxIOVs)]
	more = more || s.next+max(len(batch), 1) < len(s.iovs)
	if len(batch) == 0 {
		if more {
			return s.splice(unix.SPLICE_F_MORE)
		}
		return s.splice(0)
	}
	flags := uintptr(unix.MSG_NOSIGNAL)
	if more {
		flags |= unix.MSG_MORE
	}
	if len(batch) == 1 {
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd), uintptr(unsafe.Pointer(batch[0].Base)), uintptr(batch[0].Len), flags, 0, 0)
		return int(n), errno
	}
	if s.server && s.Unsent() >= minWarmed { // a client lends what its caller has just used
		s.warm(s.next, s.next+len(batch))
	}
	s.writeMsg.Iov = &batch[0]
	s.writeMsg.SetIovlen(len(batch))
	n, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&s.writeMsg)), flags)
	return int(n), errno
}

func (s *Stream) advance(n int) {
	if s.sent += uint64(n); s.sent == s.queued {
		s.reset()
		return
	}
	for n >= int(s.iovs[s.next].Len) {
		n -= int(s.iovs[s.next].Len)
		s.next++
	}
	s.iovs[s.next] = iovec(bytesOf(s.iovs[s.next])[n:])
}

// keepBacklog makes the unsent output independent of lent memory, and watches for a stall.
func (s *Stream) keepBacklog() {
	s.copyLent()
	s.forgetGiven()
	s.volatile = s.volatile[:0]
	if s.next > len(s.iovs)/2 {
		kept := copy(s.iovs, s.iovs[s.next:])
		clear(s.iovs[kept:])
		s.iovs, s.next = s.iovs[:kept], 0
	}
	if !s.stall.Running() {
		s.stallMark = s.sent
		s.loop.StartTimer(&s.stall, StallTimeout, (*stallCheck)(s))
	}
}

// copyLent survives the fault of a mapped file that has shrunk, and ends the connection as a send would.
func (s *Stream) copyLent() {
	defer func() {
		if recover() != nil {
			s.Abort(unix.EFAULT)
		}
	}()
	for _, i := range s.volatile {
		if i >= s.next {
			s.iovs[i] = iovec(bytes.Clone(bytesOf(s.iovs[i])))
		}
	}
}

type stallCheck Stream

func (c *stallCheck) Run() {
	s := (*Stream)(c)
	if s.sent == s.stallMark && s.sent != s.queued {
		s.Abort(ErrStalled)
	}
	s.scheduleFlush() // restarts the timer if there is still a backlog
}

func bytesOf(v unix.Iovec) []byte { return unsafe.Slice(v.Base, v.Len) }
