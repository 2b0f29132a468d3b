// Package stream runs a TCP connection on an event loop. Input is parsed in place from the loop's scratch
// memory, and output is gathered into one system call per batch, so an idle stream holds no buffers.
// Everything here happens on the loop.
package stream

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/reactor"
)

// StallTimeout ends a connection whose peer takes none of the waiting output for this long.
const StallTimeout = 30 * time.Second

// maxUnsent is the backlog at which a server stops reading, and so stops making more replies.
const maxUnsent = 8 << 20

// ErrStalled is the cause given after StallTimeout.
var ErrStalled = errors.New("the peer stopped reading")

// Receiver parses a stream's input.
type Receiver interface {
	// Receive handles the frame at the start of p and returns the bytes used, or 0 if it needs more, up to
	// MaxFrame. The bytes are valid only during the call, or until Settled for a Settler.
	Receive(p []byte) int
	// Placed says that the destination given to Expect is full.
	Placed()
}

// Settler is a Receiver that keeps referring to input after Receive has returned.
type Settler interface {
	// Settled says that the input passed so far is about to be overwritten.
	Settled()
}

// Stream is one connection.
type Stream struct {
	loop     *reactor.Loop
	fd       int
	receiver Receiver
	settler  Settler
	onClosed func(error)
	lingered func() // set by Linger
	watching reactor.Events
	server   bool
	paused   bool
	cause    error // why it is closing
	closed   bool
	input
	output
}

// Start takes over the socket, also when it fails. Call SetReceiver before returning to the loop. When
// closed is called, every Notify task has run, and no queued or expected slice is touched again.
//
// A server's stream stops reading while its peer leaves too many replies unread; a client's always reads, so
// that the two cannot deadlock.
func Start(loop *reactor.Loop, socket *Socket, closed func(cause error)) (*Stream, error) {
	s := &Stream{loop: loop, fd: socket.fd, onClosed: closed, server: socket.accepted}
	s.watching = reactor.Readable | reactor.HungUp
	if err := loop.Watch(s.fd, s.watching, s); err != nil {
		socket.Close()
		return nil, err
	}
	socket.fd = -1
	return s, nil
}

// SetReceiver says who parses the input.
func (s *Stream) SetReceiver(receiver Receiver) {
	s.receiver = receiver
	s.settler, _ = receiver.(Settler)
}

// Ready implements reactor.Handler.
func (s *Stream) Ready(events reactor.Events) {
	if events&reactor.Writable != 0 {
		s.blocked = false
		s.scheduleFlush()
	}
	switch {
	case s.watching&reactor.Readable == 0 && events&reactor.HungUp != 0:
		s.Close(unix.ECONNRESET)
	case events&^reactor.Writable != 0:
		s.Probe()
	}
}

// Closing reports whether Close has been called or the connection has failed.
func (s *Stream) Closing() bool { return s.cause != nil }

// Close stops input, makes one last attempt to send what is queued, and ends the connection once the
// running handler has returned. Only the first cause counts.
func (s *Stream) Close(cause error) {
	if s.cause == nil {
		s.cause = cause
		s.scheduleFlush()
	}
}

// Abort is Close, except that output which the kernel has not yet sent is dropped rather than delivered
// later. An initiator needs this before it retries a write elsewhere.
func (s *Stream) Abort(cause error) {
	if !s.closed {
		s.corked = true
		_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // cannot fail on a live socket
		s.Close(cause)
	}
}

// End closes a server's stream, whose last reply may explain why, and aborts a client's.
func (s *Stream) End(cause error) {
	if s.server {
		s.Close(cause)
	} else {
		s.Abort(cause)
	}
}

func (s *Stream) finish() {
	s.closed = true
	s.loop.StopTimer(&s.stall)
	s.loop.Unwatch(s.fd)
	if s.lingered != nil {
		linger(s.fd, s.lingered)
	} else {
		_ = unix.Close(s.fd)
	}
	s.sink, s.carry = nil, nil
	s.dropOutput()
	s.onClosed(s.cause)
}

// rewatch brings the watched events in line with the stream's state.
func (s *Stream) rewatch() {
	want := reactor.HungUp
	if !s.paused && (!s.server || s.Unsent() < maxUnsent) {
		want |= reactor.Readable
	}
	if s.blocked {
		want |= reactor.Writable
	}
	if want != s.watching && s.cause == nil {
		s.watching = want
		if err := s.loop.Rewatch(s.fd, want); err != nil {
			s.Close(err)
		}
	}
}
