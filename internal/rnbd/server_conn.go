package rnbd

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/rtrs"
	"github.com/millrace-storage/millrace/internal/target"
)

// connection serves one RTRS connection, and belongs to its loop.
type connection struct {
	session *session
	conn    *engine.Conn
	handles map[uint32]*handle // by device id
	last    *handle            // the most recent hit
}

// handle is one connection's way to a device.
type handle struct {
	*device
	lane *target.Lane
}

// command is the state of one chunk's I/O.
type command struct {
	op      target.Op
	request *rtrs.Request
}

// Serve implements rtrs.ConnHandler.
func (c *connection) Serve(r *rtrs.Request) {
	errno := unix.EINVAL
	var reply []byte
	if len(r.Message) >= headerSize {
		switch le.Uint16(r.Message) {
		case typeIO:
			if errno = c.submit(r); errno == 0 {
				return
			}
		case typeSessionInfo:
			if len(r.Message) > headerSize && !r.Write && len(r.Data.Bytes) >= sessionInfoSize {
				reply, errno = encodeSessionInfo(typeSessionInfoReply, min(r.Message[headerSize], protocolVersion)), 0
			}
		case typeOpen:
			if request, ok := decodeOpenRequest(r.Message); ok && !r.Write && len(r.Data.Bytes) >= openReplySize {
				reply, errno = c.open(request)
			}
		case typeClose:
			if len(r.Message) >= closeSize {
				c.closeDevice(le.Uint32(r.Message[headerSize:]))
				errno = 0
			}
		}
	}
	r.Reply(errno, r.Data.Slice(0, copy(r.Data.Bytes, reply)))
}

func (c *connection) open(request openRequest) ([]byte, unix.Errno) {
	d, err := c.session.open(c, request)
	if err != nil {
		c.conn.Vector.Log().Warn("RNBD open refused", "peer", c.conn.Peer.Remote, "volume", request.name, "cause", err)
		if errno, ok := errors.AsType[unix.Errno](err); ok {
			return nil, errno
		}
		return nil, errnos.Of(err, target.Inspect)
	}
	disk := d.disk
	reply := openReply{
		Type: typeOpenReply, Device: d.id, Sectors: uint64(disk.Size()) >> sectorShift,
		MaxSectors: engine.MaxBuffer >> sectorShift, MaxSegments: engine.MaxBuffer >> 12, MaxZeroesSectors: maxRange >> sectorShift,
		BlockSize: uint16(disk.BlockSize), PhysicalBlockSize: uint16(min(disk.PhysicalBlockSize, maxBlockSize)),
		CachePolicy: cacheWriteBack | cacheFUA,
	}
	if disk.CanDiscard {
		reply.MaxDiscardSectors, reply.DiscardGranularity = maxRange>>sectorShift, uint32(disk.PhysicalBlockSize)
	}
	if request.wantsID {
		reply.Mark, reply.ID = [2]byte([]byte(idMark)), [8]byte(disk.ID[:])
	}
	return reply.encode(), 0
}

func (c *connection) closeDevice(id uint32) {
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.devices[id]; d != nil {
		d.close()
	}
}

// find returns the handle on a device that the session has open, or nil.
func (c *connection) find(id uint32) *handle {
	if c.last != nil && c.last.id == id {
		return c.last
	}
	if c.last = c.handles[id]; c.last == nil {
		s := c.session
		s.mu.Lock()
		defer s.mu.Unlock()
		if d := s.devices[id]; d != nil {
			c.last, _ = d.join(c) // the client is told that the device is not open
		}
	}
	return c.last
}

// submit starts an I/O, or returns why not.
func (c *connection) submit(r *rtrs.Request) unix.Errno {
	request, ok := decodeIORequest(r.Message)
	if !ok {
		return unix.EINVAL
	}
	h := c.find(request.device)
	if h == nil {
		return unix.ENOTCONN
	}
	kind, carried := target.Flush, 0
	switch request.operation & opMask {
	case opRead:
		kind, carried = target.Read, int(request.size)
	case opWrite:
		kind, carried = target.Write, int(request.size)
	case opDiscard:
		kind = target.Discard
	case opWriteZeroes:
		kind = target.Zero
	case opFlush:
	default:
		return unix.EOPNOTSUPP
	}
	changes := kind != target.Read && kind != target.Flush
	switch {
	case len(r.Data.Bytes) != carried || kind != target.Flush && r.Write != changes:
		return unix.EINVAL
	case changes && h.mode == readOnly:
		return unix.EROFS
	case kind != target.Flush && request.sector>>(63-sectorShift) != 0:
		return errnos.Of(target.ErrOutOfRange, kind)
	}
	k, _ := r.State.(*command)
	if k == nil {
		k = &command{request: r}
		k.op.Done, k.op.MayLend, k.op.Deallocate, r.State = k, true, true, k
	}
	op := &k.op
	op.Kind, op.FUA, op.Data, op.Transient = kind, request.operation&flagFUA != 0, r.Data, r.Transient && kind == target.Write
	op.Offset, op.Length = int64(request.sector<<sectorShift), int64(request.size)
	h.lane.Submit(h.disk, op)
	return 0
}

// Finished implements engine.Completer.
func (k *command) Finished(err error) {
	switch {
	case err != nil:
		k.request.Reply(errnos.Of(err, k.op.Kind), rdma.Local{})
	case k.op.Kind == target.Read:
		k.request.Reply(0, k.op.Data)
	default:
		k.request.Reply(0, rdma.Local{})
	}
}

// errnos has EIO for a range outside the device too, as Linux does.
var errnos = target.Statuses[unix.Errno]{
	ByCause: map[error]unix.Errno{
		target.ErrNotFound: unix.ENOENT, access.ErrDenied: unix.EACCES, target.ErrUnaligned: unix.EINVAL,
		target.ErrReadOnly: unix.EROFS, target.ErrAborted: unix.ENOTCONN, target.ErrRemoved: unix.ENOTCONN,
		reservation.ErrConflict: unix.EBADE,
	},
	Refused: unix.EIO, NoSpace: unix.ENOSPC, ReadFault: unix.EIO, WriteFault: unix.EIO, ReserveFault: unix.EIO,
}

// drop gives up the handle on a device.
func (c *connection) drop(id uint32) {
	h := c.handles[id]
	if h == nil {
		return
	}
	delete(c.handles, id)
	c.last = nil
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	delete(h.users, c)
	h.lane.Close()
}

// Closed implements rtrs.ConnHandler.
func (c *connection) Closed() {
	for id := range c.handles {
		c.drop(id)
	}
}
