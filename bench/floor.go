package main

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The floor is a TCP server with no logic. It busy-polls, and answers all the requests of one read with one
// writev from its memory. Its client only counts bytes. Messages have the sizes of NVMe/TCP's.
const (
	floorRequest = 72
	floorHeader  = 24
	floorBlock   = 4096
)

var floorServer = &server{name: "the floor", command: func(port int, _ string) ([]string, error) {
	return []string{"bench", "floor", strconv.Itoa(port)}, nil
}}

func init() { roles["floor"] = serveFloor }

func serveFloor(args []string) error {
	memory := noise(volumeSize)
	listener, err := net.Listen("tcp4", "127.0.0.1:"+args[0])
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			_ = withSocket(conn, func(fd uintptr) error { return answerFloor(fd, memory) }) // ends when the client leaves
		}
	}
	return err
}

func withSocket(conn net.Conn, f func(fd uintptr) error) error {
	file, err := conn.(*net.TCPConn).File() // out of Go's poller, which would be woken for every message
	if err := errors.Join(err, conn.Close()); err != nil {
		return err
	}
	defer file.Close()
	fd := file.Fd()
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return err
	}
	return f(fd)
}

// spin repeats a system call until it does something.
func spin(trap, fd uintptr, data unsafe.Pointer, length int) (int, error) {
	for {
		switch n, _, errno := unix.RawSyscall6(trap, fd, uintptr(data), uintptr(length), 0, 0, 0); {
		case errno == unix.EAGAIN || errno == unix.EINTR:
		case errno != 0:
			return 0, errno
		case n == 0:
			return 0, net.ErrClosed
		default:
			return int(n), nil
		}
	}
}

func answerFloor(fd uintptr, memory []byte) error {
	input, header := make([]byte, 256*floorRequest), make([]byte, floorHeader)
	var vectors []unix.Iovec
	for kept := 0; ; {
		n, err := spin(unix.SYS_RECVFROM, fd, unsafe.Pointer(&input[kept]), len(input)-kept)
		if err != nil {
			return err
		}
		requests := input[:kept+n]
		for vectors = vectors[:0]; len(requests) >= floorRequest; requests = requests[floorRequest:] {
			vectors = append(vectors, unix.Iovec{Base: &header[0], Len: floorHeader},
				unix.Iovec{Base: &memory[binary.LittleEndian.Uint32(requests)], Len: floorBlock})
		}
		kept = copy(input, requests)
		for rest := vectors; len(rest) > 0; {
			if n, err = spin(unix.SYS_WRITEV, fd, unsafe.Pointer(&rest[0]), len(rest)); err != nil {
				return err
			}
			for ; len(rest) > 0 && n >= int(rest[0].Len); rest = rest[1:] {
				n -= int(rest[0].Len)
			}
			if n > 0 {
				rest[0].Base, rest[0].Len = (*byte)(unsafe.Add(unsafe.Pointer(rest[0].Base), n)), rest[0].Len-uint64(n)
			}
		}
	}
}

// floor returns the contender that reads 4 KiB blocks from the floor at a depth.
func floor(depth int) contender {
	return contender{floorServer.name, func() (figures, error) {
		return floorServer.use(func() (f figures, err error) {
			conn, err := net.Dial("tcp4", floorServer.hostPort())
			if err != nil {
				return nil, err
			}
			err = withSocket(conn, func(fd uintptr) (err error) { f, err = driveFloor(fd, depth); return err })
			return f, err
		})
	}}
}

func driveFloor(fd uintptr, depth int) (figures, error) {
	requests, input := make([]byte, depth*floorRequest), make([]byte, 256<<10)
	rounds := make([]time.Duration, 0, 1<<20)
	var done, partial int
	start := time.Now()
	var now time.Duration
	for ready := depth; now < *duration; done += ready {
		for i := range ready {
			binary.LittleEndian.PutUint32(requests[i*floorRequest:], rand.Uint32N(volumeSize/floorBlock)*floorBlock)
		}
		if _, err := spin(unix.SYS_SENDTO, fd, unsafe.Pointer(&requests[0]), ready*floorRequest); err != nil {
			return nil, err
		}
		for partial < floorHeader+floorBlock {
			n, err := spin(unix.SYS_RECVFROM, fd, unsafe.Pointer(&input[0]), len(input))
			if err != nil {
				return nil, err
			}
			partial += n
		}
		ready, partial = partial/(floorHeader+floorBlock), partial%(floorHeader+floorBlock)
		before := now
		now = time.Since(start)
		rounds = append(rounds, now-before)
	}
	slices.Sort(rounds) // at depth 1, each round is one request
	return figures{perSecond: float64(done) / now.Seconds(), median: float64(rounds[len(rounds)/2]) / 1e3}, nil
}
