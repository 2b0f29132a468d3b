package iwarp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/stream"
)

// Dialer opens software connections. The zero value is ready for use.
type Dialer struct {
	// CRC asks for MPA's CRC-32C. It is always granted to a peer that asks.
	CRC bool
}

// link is a connection during its MPA handshake, which runs on Go's own poller.
type link struct {
	conn          *net.TCPConn
	local, remote netip.AddrPort
	request       mpaFrame
	qp            *qp
}

func newLink(conn *net.TCPConn, request mpaFrame) *link {
	l := &link{conn: conn, request: request}
	l.local, l.remote = stream.Addresses(conn)
	return l
}

// Dial connects to remote, from local if that is valid.
func (d Dialer) Dial(ctx context.Context, local netip.Addr, remote netip.AddrPort) (rdma.Link, error) {
	conn, err := stream.Dial(ctx, local, remote)
	if err != nil {
		return nil, err
	}
	request := mpaFrame{flags: flagEnhanced | 2}
	if d.CRC {
		request.flags |= flagCRC
	}
	return newLink(conn, request), nil
}

// Incoming reads the request on an accepted connection, within the deadline that the caller has set. The
// caller closes conn if it fails.
func Incoming(conn *net.TCPConn) (rdma.Link, error) {
	request, err := readMPA(conn, RequestKey)
	if err != nil {
		return nil, err
	}
	l := newLink(conn, request)
	if request.flags&flagMarkers != 0 {
		l.Reject(nil)
		return nil, errMarkers
	}
	return l, nil
}

var errMarkers = errors.New("the peer wants MPA markers, which are not supported")

func (*link) Device() rdma.Device                         { return device{} }
func (l *link) Addresses() (local, remote netip.AddrPort) { return l.local, l.remote }
func (l *link) Offer() rdma.Params                        { return paramsOf(&l.request) }
func (l *link) Close()                                    { _ = l.conn.Close() }

func paramsOf(f *mpaFrame) rdma.Params {
	if !f.enhanced() {
		// Before RFC 6581 the depths were not exchanged. One is what any peer can take.
		return rdma.Params{PrivateData: f.privateData, ReadsIn: 1, ReadsOut: maxReads}
	}
	return rdma.Params{PrivateData: f.privateData, ReadsIn: int(f.ird & depthMask), ReadsOut: int(f.ord & depthMask)}
}

func (l *link) NewQP(config rdma.QPConfig) (rdma.QP, error) {
	l.qp = newQP(config)
	return l.qp, nil
}

func (l *link) Connect(ctx context.Context, params rdma.Params) (rdma.Params, error) {
	defer context.AfterFunc(ctx, func() { _ = l.conn.SetDeadline(time.Unix(1, 0)) })()
	l.request.ird, l.request.ord = uint16(advertisedDepth(params.ReadsIn)), uint16(advertisedDepth(params.ReadsOut))
	l.request.privateData = params.PrivateData
	_, err := l.conn.Write(l.request.encode(RequestKey))
	var reply mpaFrame
	if err == nil {
		reply, err = readMPA(l.conn, replyKey)
	}
	switch {
	case ctx.Err() != nil:
		return rdma.Params{}, fmt.Errorf("no iWARP handshake: %w", ctx.Err())
	case err != nil:
		return rdma.Params{}, err
	case reply.flags&flagReject != 0:
		return rdma.Params{}, &rdma.RejectedError{PrivateData: reply.privateData}
	case reply.flags&flagMarkers != 0:
		return rdma.Params{}, errMarkers
	}
	theirs := paramsOf(&reply)
	return theirs, l.start(false, (reply.flags|l.request.flags)&flagCRC != 0, min(int(l.request.ord), theirs.ReadsIn))
}

func (l *link) reply(flags uint16, privateData []byte) mpaFrame {
	return mpaFrame{flags: flags | l.request.flags&(flagCRC|flagEnhanced|0xff), privateData: privateData}
}

func (l *link) Accept(_ context.Context, params rdma.Params) error {
	reply := l.reply(0, params.PrivateData)
	readsOut := advertisedDepth(min(params.ReadsOut, l.Offer().ReadsIn))
	reply.ird, reply.ord = uint16(advertisedDepth(params.ReadsIn)), uint16(readsOut)
	if l.request.ird&irdPeerToPeer != 0 {
		// The requester will open with an empty WRITE or READ, which need no special handling.
		reply.ird |= irdPeerToPeer
		if l.request.ord&(ordWriteSignal|ordReadSignal) == ordReadSignal {
			reply.ird, reply.ord = max(reply.ird, irdPeerToPeer|1), reply.ord|ordReadSignal
		} else {
			reply.ord |= ordWriteSignal
		}
	}
	if _, err := l.conn.Write(reply.encode(replyKey)); err != nil {
		return err
	}
	return l.start(true, reply.flags&flagCRC != 0, readsOut)
}

func (l *link) Reject(privateData []byte) {
	reply := l.reply(flagReject, privateData)
	_, _ = l.conn.Write(reply.encode(replyKey)) // the close that follows refuses it too
}

// start moves the connection to its QP's loop.
func (l *link) start(responder, crc bool, readsOut int) error {
	socket, err := stream.Detach(l.conn, responder)
	if err != nil {
		return err
	}
	defer socket.Close()
	err = net.ErrClosed
	l.qp.loop.Call(func() { err = l.qp.start(socket, responder, crc, readsOut) })
	return err
}
