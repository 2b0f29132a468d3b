package access

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Sizes and offsets of struct inet_diag_req_v2 and struct inet_diag_msg.
const (
	diagRequestSize = 56
	diagStateOffset = 1
	diagUserOffset  = 64
)

// Identify describes the peer of a TCP connection.
func Identify(local, remote netip.AddrPort) Peer {
	peer := Peer{Local: local, Remote: remote, User: UnknownUser}
	if remote.Addr().IsLoopback() {
		peer.User = socketOwner(remote, local)
	}
	return peer
}

// socketOwner asks the kernel who owns the local socket that is connected from one address to another.
func socketOwner(from, to netip.AddrPort) int {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return UnknownUser
	}
	defer unix.Close(fd)

	message := make([]byte, unix.NLMSG_HDRLEN+diagRequestSize)
	binary.NativeEndian.PutUint32(message, uint32(len(message)))
	binary.NativeEndian.PutUint16(message[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(message[6:], unix.NLM_F_REQUEST)
	request := message[unix.NLMSG_HDRLEN:]
	request[0], request[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if from.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request[8:], from.Port())
	binary.BigEndian.PutUint16(request[10:], to.Port())
	copy(request[12:], from.Addr().AsSlice())
	copy(request[28:], to.Addr().AsSlice())
	binary.NativeEndian.PutUint64(request[48:], ^uint64(0)) // no cookie
	if _, err := unix.Write(fd, message); err != nil {
		return UnknownUser
	}

	reply := make([]byte, 1024)
	n, err := unix.Read(fd, reply)
	if err != nil || n < unix.NLMSG_HDRLEN+diagUserOffset+4 || binary.NativeEndian.Uint16(reply[4:]) != unix.SOCK_DIAG_BY_FAMILY {
		return UnknownUser
	}
	// A socket that its owner has closed reads as root's.
	found := reply[unix.NLMSG_HDRLEN:]
	if found[diagStateOffset] != unix.BPF_TCP_ESTABLISHED {
		return UnknownUser
	}
	return int(binary.NativeEndian.Uint32(found[diagUserOffset:]))
}
