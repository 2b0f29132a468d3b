package rnbd

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/rtrs"
)

var errClosedByServer = errors.New("the server has closed the device")

// channel turns requests into I/O messages on one connection.
type channel struct {
	conn    *rtrs.ClientConn
	port    *initiator.Port
	device  uint32
	message [ioSize]byte
}

// Issue implements initiator.Channel.
func (ch *channel) Issue(tag int, r *initiator.Request) bool {
	request := ioRequest{device: ch.device, sector: uint64(r.Offset) >> sectorShift, size: uint32(r.Length)}
	var data []byte
	switch r.Op {
	case initiator.Read:
		request.operation, data = opRead, r.Data
	case initiator.Write:
		request.operation, data = opWrite, r.Data
	case initiator.Flush:
		request.operation, request.sector = opFlush, 0
	case initiator.Discard:
		request.operation = opDiscard
	case initiator.WriteZeroes:
		request.operation = opWriteZeroes
	case initiator.CompareAndWrite, initiator.Custom:
		ch.port.Complete(tag, errors.ErrUnsupported)
		return true
	}
	write := r.Op != initiator.Read && r.Op != initiator.Flush
	if write && r.FUA {
		request.operation |= flagFUA
	}
	request.encode(&ch.message)
	return ch.conn.Submit(tag, ch.message[:], data, write)
}

// Resume implements rtrs.Consumer.
func (ch *channel) Resume() { ch.port.Resume() }

var meanings = map[unix.Errno]error{
	unix.EROFS: initiator.ErrReadOnly, unix.EBADE: initiator.ErrReserved, unix.ENOSPC: initiator.ErrNoSpace,
	unix.EINVAL: initiator.ErrInvalid, unix.EOPNOTSUPP: errors.ErrUnsupported,
}

// Replied implements rtrs.Consumer.
func (ch *channel) Replied(tag int, errno unix.Errno) {
	switch {
	case errno == 0:
		ch.port.Complete(tag, nil)
	case errno == unix.ENOTCONN:
		ch.conn.Close(errClosedByServer) // the request stays in flight, and so is sent again once the device is open
	case meanings[errno] != nil:
		ch.port.Complete(tag, fmt.Errorf("%w: %w", meanings[errno], errno))
	default:
		ch.port.Complete(tag, fmt.Errorf("the server reports: %w", errno))
	}
}
