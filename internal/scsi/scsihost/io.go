package scsihost

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/scsi"
)

var be = binary.BigEndian

// zeroBlock is the pattern of WRITE SAME. Nothing writes to it.
var zeroBlock [maxBlockSize]byte

var errShort = initiator.ProtocolError("a command succeeded without moving all of its data")

// channel turns requests into commands on one connection.
type channel struct {
	conn *Conn
	port *initiator.Port
	link *link
}

// Issue implements initiator.Channel.
func (ch *channel) Issue(tag int, r *initiator.Request) bool {
	if ch.conn.cause != nil {
		return false
	}
	d, c := &ch.link.disk, ch.conn.command(tag)
	first, count := uint64(r.Offset>>d.blockShift), uint32(r.Length>>d.blockShift)
	c.Data, c.Outbound, c.thenFlush = r.Data, true, false
	var flags uint8
	if r.FUA && d.fua && (r.Op == initiator.Write || r.Op == initiator.CompareAndWrite) {
		flags = scsi.FlagFUA
	} else {
		c.thenFlush = r.FUA && r.Op != initiator.Read && r.Op != initiator.Flush
	}
	switch r.Op {
	case initiator.Read:
		c.CDB, c.Outbound = scsi.Block16(scsi.OpRead16, 0, first, count), false
	case initiator.Write:
		c.CDB = scsi.Block16(scsi.OpWrite16, flags, first, count)
	case initiator.CompareAndWrite:
		c.CDB = scsi.Block16(scsi.OpCompareAndWrite, flags, first, count)
	case initiator.WriteZeroes:
		if r.Deallocate && d.unmapsZeros {
			flags = scsi.FlagUnmap
		}
		c.CDB, c.Data = scsi.Block16(scsi.OpWriteSame16, flags, first, count), zeroBlock[:1<<d.blockShift]
	case initiator.Discard:
		c.parameters = [24]byte{1: 22, 3: 16}
		be.PutUint64(c.parameters[8:], first)
		be.PutUint32(c.parameters[16:], count)
		c.CDB, c.Data = scsi.CDB{scsi.OpUnmap, 8: uint8(len(c.parameters))}, c.parameters[:]
	case initiator.Flush:
		c.makeFlush()
	case initiator.Custom:
		c.Data = nil
		ch.port.Complete(tag, errors.ErrUnsupported)
		return true
	}
	ch.conn.start(c)
	return true
}

func (c *Command) makeFlush() {
	c.CDB, c.Data, c.Outbound, c.thenFlush = scsi.CDB{scsi.OpSynchronizeCache10}, nil, false, false
}

func (ch *channel) completed(c *Command, result scsi.Result, whole bool) {
	flushing := c.CDB[0] == scsi.OpSynchronizeCache10
	switch {
	case result == scsi.Good && !whole:
		ch.port.Complete(c.Tag, errShort)
	case result == scsi.Good && c.thenFlush:
		c.makeFlush()
		ch.conn.start(c)
	case result == scsi.Good:
		ch.port.Complete(c.Tag, nil)
	case mayBeReplaced(result):
		ch.conn.Endpoint.Close(result) // the request stays in flight, and so is sent again once the disk is checked
	case !wasNotRun(result):
		ch.port.Complete(c.Tag, errorOf(result))
	case flushing && ch.port.Request(c.Tag).Op == initiator.CompareAndWrite: // which must not be sent twice
		ch.conn.start(c)
	case result.Class() == scsi.UnitAttention:
		ch.link.askForRefresh()
		ch.port.Retry(c.Tag, result)
	default:
		ch.port.RetryLater(c.Tag, result)
	}
}

// mayBeReplaced reports the unit attentions after which a LUN may be another disk.
func mayBeReplaced(result scsi.Result) bool {
	return result.Class() == scsi.UnitAttention && result.ASC() == scsi.LUNsChanged.ASC()
}

func wasNotRun(result scsi.Result) bool {
	return result.Class() == scsi.UnitAttention || result == scsi.Busy || result == scsi.TaskSetFull
}

var meanings = map[scsi.Result]error{
	scsi.OutOfRange: initiator.ErrOutOfRange, scsi.WriteProtected: initiator.ErrReadOnly,
	scsi.DataDiffers: initiator.ErrMiscompare, scsi.ReservationConflict: initiator.ErrReserved,
	scsi.NoSpace: initiator.ErrNoSpace, scsi.InvalidOpcode: errors.ErrUnsupported, scsi.NoSuchLUN: initiator.ErrNotFound,
}

func errorOf(result scsi.Result) error {
	if meaning := meanings[result]; meaning != nil {
		return fmt.Errorf("%w: %w", meaning, result)
	}
	return result
}
