package stream

import (
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// lingerTimeout bounds the wait for a peer to hang up in turn.
const lingerTimeout = 2 * time.Second

// Linger is Close, except that the peer sees the end of its input and may go on sending until it hangs up, where
// a closed socket would answer with a reset. Call it on a stream that is not closing. Another goroutine calls done
// when the socket is gone.
func (s *Stream) Linger(cause error, done func()) {
	s.lingered = done
	s.Close(cause)
}

// linger takes over fd. Errors only mean that the peer has gone, or has had its time.
func linger(fd int, done func()) {
	_ = unix.Shutdown(fd, unix.SHUT_WR)
	go func() {
		socket := os.NewFile(uintptr(fd), "socket")
		_ = socket.SetReadDeadline(time.Now().Add(lingerTimeout))
		_, _ = io.Copy(io.Discard, socket)
		_ = socket.Close()
		done()
	}()
}
