package engine

import "github.com/millrace-storage/millrace/internal/rdma"

// Lease lets one command of an initiator use its caller's slice on an RDMA connection. In software that is
// the slice itself. A card gets a buffer of the connection's realm, whose pool must allow the access.
type Lease struct {
	Local  rdma.Local  // for sending the bytes
	Remote rdma.Remote // for the peer to READ or WRITE them

	data   []byte
	access rdma.Access
	binder rdma.Binder // set while the slice is bound
	bounce Buffer
	waiter Completer
}

// Lease prepares data, at most MaxBuffer bytes, for being sent (no access), read by the peer, or written by
// it. Like Share.Claim, it reports true if l is ready now, and otherwise tells waiter later.
func (c *Conn) Lease(l *Lease, data []byte, access rdma.Access, waiter Completer) bool {
	l.data, l.access = data, access
	if c.binder != nil {
		l.Local = rdma.Local{Bytes: data, Lent: true}
		if access != 0 {
			l.binder, l.Remote = c.binder, c.binder.Bind(data, access)
		}
		return true
	}
	l.waiter = waiter
	if !c.Share.Claim(&l.bounce, len(data), (*leaseWaiter)(l)) {
		return false
	}
	l.fill()
	return true
}

type leaseWaiter Lease

func (w *leaseWaiter) Finished(err error) {
	if err == nil {
		(*Lease)(w).fill()
	}
	w.waiter.Finished(err)
}

func (l *Lease) fill() {
	l.Local, l.Remote = l.bounce.Local, l.bounce.buffer.slab.region.Remote()
	l.Remote.Address += uint64(l.bounce.buffer.offset)
	l.Remote.Length = uint32(len(l.data))
	if l.access != rdma.RemoteWrite {
		copy(l.bounce.Bytes, l.data)
	}
}

// Return ends the lease, after the command's reply or the handler's Closed. The first written bytes are
// then in the caller's slice. It does nothing for a lease that is not in use.
func (l *Lease) Return(written int) {
	if l.binder != nil {
		l.binder.Unbind(l.Remote.Key)
	} else if l.access == rdma.RemoteWrite && l.bounce.Bytes != nil {
		copy(l.data, l.bounce.Bytes[:written])
	}
	l.bounce.Release()
	l.binder, l.data, l.Local.Bytes = nil, nil, nil
}
