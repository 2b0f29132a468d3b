package engine

import (
	"context"
	"net"
	"net/netip"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/stream"
)

// TCPConn is a TCP connection on a vector.
type TCPConn struct {
	Endpoint
	Stream *stream.Stream
	// Linger gives a peer that has logged in time to hang up when this end closes, instead of a reset.
	Linger bool
}

// TCPHandler is a protocol's end of a TCPConn.
type TCPHandler interface {
	stream.Receiver
	// Closed is the last call. Every Notify task has run, every wait for a buffer has failed, and no queued
	// or expected slice is touched again.
	Closed(cause error)
}

// Route says where and how to connect.
type Route struct {
	Local  netip.Addr // optional
	Remote netip.AddrPort
	Fabric Fabric
}

// DialTCP connects, and calls attach on the vector's loop to get the connection's handler. Once attach
// has been called, so will the handler's Closed be.
func (v *Vector) DialTCP(ctx context.Context, route Route, attach func(*TCPConn) TCPHandler) (*TCPConn, error) {
	conn, err := stream.Dial(ctx, route.Local, route.Remote)
	if err != nil {
		return nil, err
	}
	peer := access.Peer{User: access.UnknownUser}
	peer.Local, peer.Remote = stream.Addresses(conn)
	return v.adoptTCP(conn, peer, Placement{}, attach)
}

// adoptTCP takes over conn and the placement, also when it fails.
func (v *Vector) adoptTCP(conn *net.TCPConn, peer access.Peer, placement Placement, attach func(*TCPConn) TCPHandler) (*TCPConn, error) {
	socket, err := stream.Detach(conn, placement.Vector != nil)
	if err == nil && !v.engine.hold() {
		socket.Close()
		err = ErrClosed
	}
	if err != nil {
		placement.Leave()
		return nil, err
	}
	c := &TCPConn{}
	c.Peer, c.placement = peer, placement
	c.init(v, v.buffers, c)
	v.Call(func() {
		var handler TCPHandler
		if c.Stream, err = stream.Start(v.Loop, socket, func(cause error) { c.leave(cause, handler.Closed) }); err == nil {
			handler = attach(c)
			c.Stream.SetReceiver(handler)
			c.join()
		}
	})
	if err != nil {
		placement.Leave()
		v.engine.busy.Done()
		return nil, err
	}
	return c, nil
}

// Queue sends memory without copying it. Unless it is Lent, it must stay unchanged until a later
// Stream.Notify has fired.
func (c *TCPConn) Queue(data rdma.Local) { c.Stream.Queue(data.Bytes, data.Lent, data.Given) }

func (c *TCPConn) canLend() bool { return !c.Stream.Congested() }

func (c *TCPConn) end(cause error) {
	if !c.Linger || !c.established || c.Stream.Closing() {
		c.Stream.End(cause)
		return
	}
	e := c.Vector.engine
	e.lingering.Add(1)
	c.keepsPlace = true // so that the limit on connections bounds these sockets too
	c.Stream.Linger(cause, func() {
		c.placement.Leave()
		e.lingering.Done()
	})
}
