package stream

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// Socket is a connection that has left Go's network poller and not yet joined a loop. Sockets are made
// off the loop.
type Socket struct {
	Local, Remote netip.AddrPort
	fd            int
	accepted      bool
}

// Listen opens a TCP port on exactly the given address family.
func Listen(ctx context.Context, address netip.AddrPort) (*net.TCPListener, error) {
	network := "tcp6"
	if address.Addr().Is4() {
		network = "tcp4"
	}
	config := net.ListenConfig{Control: tune(address.Addr())}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(ctx, network, address.String())
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

// Dial connects to remote, from local if that is valid.
func Dial(ctx context.Context, local netip.Addr, remote netip.AddrPort) (*net.TCPConn, error) {
	dialer := net.Dialer{Control: tune(remote.Addr())}
	var from netip.AddrPort
	if local.IsValid() {
		from = netip.AddrPortFrom(local, 0)
	}
	return dialer.DialTCP(ctx, "tcp", from, remote)
}

// tune drops paced congestion control on loopback, where there is no congestion and pacing costs timers.
func tune(address netip.Addr) func(string, string, syscall.RawConn) error {
	return func(_, _ string, raw syscall.RawConn) error {
		if !address.IsLoopback() {
			return nil
		}
		return raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") // only a speed-up
		})
	}
}

// Addresses returns the two ends of conn, with IPv4 addresses in their own form.
func Addresses(conn *net.TCPConn) (local, remote netip.AddrPort) {
	plain := func(a net.Addr) netip.AddrPort {
		address := a.(*net.TCPAddr).AddrPort()
		return netip.AddrPortFrom(address.Addr().Unmap(), address.Port())
	}
	return plain(conn.LocalAddr()), plain(conn.RemoteAddr())
}

// Detach closes conn and returns the connection as a Socket. Accepted says that this end is the server.
func Detach(conn *net.TCPConn, accepted bool) (*Socket, error) {
	defer conn.Close()
	socket := &Socket{accepted: accepted}
	socket.Local, socket.Remote = Addresses(conn)
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	if closed := raw.Control(func(fd uintptr) { socket.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }); closed != nil {
		return nil, closed
	}
	if err != nil {
		return nil, fmt.Errorf("take over a socket: %w", err)
	}
	return socket, nil
}

// Close closes a socket that no stream has taken over.
func (s *Socket) Close() {
	if s.fd >= 0 {
		_ = unix.Close(s.fd)
		s.fd = -1
	}
}

// HasPrefix reports whether conn's input starts with prefix, without consuming any. It waits, up to conn's
// deadline, until that is decided.
func HasPrefix(conn *net.TCPConn, prefix string) (bool, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false, err
	}
	seen := make([]byte, len(prefix))
	var n int
	waitErr := raw.Read(func(fd uintptr) bool {
		n, _, err = unix.Recvfrom(int(fd), seen, unix.MSG_PEEK)
		if err != nil {
			return err != unix.EAGAIN && err != unix.EINTR //nolint:errorlint // a bare errno
		}
		return n == 0 || n == len(prefix) || string(seen[:n]) != prefix[:n]
	})
	if waitErr != nil {
		return false, waitErr
	}
	return string(seen) == prefix, err
}
