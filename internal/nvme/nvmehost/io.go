package nvmehost

import (
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nvme"
)

// ioChannel turns requests into commands on one I/O queue. A request's tag is its command id, and the
// second half of a fused pair has that plus the queue's depth.
type ioChannel struct {
	queue      *queue
	port       *initiator.Port
	namespace  uint32
	blockShift int
	depth      int
	room       int // free entries
	refused    bool
}

// Issue implements initiator.Channel.
func (ch *ioChannel) Issue(tag int, r *initiator.Request) bool {
	entries := 1
	if r.Op == initiator.CompareAndWrite {
		entries = 2
	}
	if ch.refused = ch.room < entries || ch.queue.cause != nil; ch.refused {
		return false
	}
	ch.room -= entries
	first, count := uint64(r.Offset>>ch.blockShift), uint64(r.Length>>ch.blockShift)
	var bits uint32
	if r.FUA {
		bits = nvme.BitFUA
	}
	var s *slot
	switch r.Op {
	case initiator.Read:
		s = ch.fill(tag, nvme.OpRead, r.Data)
		s.command.SetBlocks(first, count, bits)
	case initiator.Write:
		s = ch.fill(tag, nvme.OpWrite, r.Data)
		s.command.SetBlocks(first, count, bits)
	case initiator.WriteZeroes:
		if r.Deallocate {
			bits |= nvme.BitDeallocate
		}
		s = ch.fill(tag, nvme.OpWriteZeroes, nil)
		s.command.SetBlocks(first, count, bits)
	case initiator.Discard:
		s = ch.fill(tag, nvme.OpDatasetManagement, nil)
		s.data = s.ranges[:]
		nvme.PutRange(s.data, first, uint32(count))
		s.command.SetDword(11, nvme.BitDSMDeallocate)
	case initiator.CompareAndWrite:
		s = ch.fill(tag, nvme.OpCompare, r.Data[:r.Length])
		write := ch.fill(tag+ch.depth, nvme.OpWrite, r.Data[r.Length:])
		s.command.SetBlocks(first, count, 0)
		write.command.SetBlocks(first, count, bits)
		s.command.SetFuse(nvme.FuseFirst)
		write.command.SetFuse(nvme.FuseSecond)
		s.partner, write.partner = write, s
	case initiator.Flush:
		s = ch.fill(tag, nvme.OpFlush, nil)
	case initiator.Custom:
		ch.room++
		ch.port.Complete(tag, errors.ErrUnsupported)
		return true
	}
	ch.queue.start(s)
	return true
}

func (ch *ioChannel) fill(id int, opcode uint8, data []byte) *slot {
	s := ch.queue.slot(id)
	s.command, s.data, s.partner = nvme.NewCommand(opcode, ch.namespace), data, nil
	s.command.SetID(uint16(id))
	return s
}

func (ch *ioChannel) completed(s *slot, status nvme.Status) {
	ch.room++
	tag := int(s.command.ID())
	if other := s.partner; other != nil {
		if s.status = status; other.sent {
			return
		}
		if tag %= ch.depth; status == nvme.Success || status.Code() == nvme.FusedFailed && other.status != nvme.Success {
			status = other.status
		}
	}
	switch {
	case status == nvme.Success:
		ch.port.Complete(tag, nil)
	case status.IsPathError():
		ch.queue.endpoint.Close(status) // the request stays in flight, and so is sent again
	default:
		ch.port.Complete(tag, errorOf(status))
	}
	if ch.refused {
		ch.port.Resume()
	}
}

var meanings = map[nvme.Status]error{
	nvme.OutOfRange: initiator.ErrOutOfRange, nvme.WriteProtected: initiator.ErrReadOnly,
	nvme.CompareFailure: initiator.ErrMiscompare, nvme.ReservationConflict: initiator.ErrReserved,
	nvme.CapacityExceeded: initiator.ErrNoSpace, nvme.InvalidOpcode: errors.ErrUnsupported,
	nvme.InvalidNamespace: initiator.ErrNotFound,
}

func errorOf(status nvme.Status) error {
	if meaning := meanings[status.Code()]; meaning != nil {
		return fmt.Errorf("%w: %w", meaning, status)
	}
	return status
}
