package reactor

import "golang.org/x/sys/unix"

const pipeSize = 256 << 10

// Pipe returns the two ends of the loop's pipe for splicing, or false if there can be none. Leave it empty,
// or call DiscardPipe.
func (l *Loop) Pipe() (out, in int, ok bool) {
	if l.pipe == nil {
		ends := make([]int, 2)
		if unix.Pipe2(ends, unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
			return 0, 0, false
		}
		_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, pipeSize) // a smaller one takes more calls
		l.pipe = ends
	}
	return l.pipe[0], l.pipe[1], true
}

// DiscardPipe drops the pipe and what is in it.
func (l *Loop) DiscardPipe() {
	for _, fd := range l.pipe {
		_ = unix.Close(fd)
	}
	l.pipe = nil
}
