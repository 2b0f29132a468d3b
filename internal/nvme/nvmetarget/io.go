package nvmetarget

import (
	"slices"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/target"
)

// validateIO finds the namespace, and prepares c.op for the commands that name a range of blocks.
func (c *command) validateIO() nvme.Status {
	q, op := c.queue, &c.op
	if c.Opcode() == nvme.OpFabrics {
		return nvme.InvalidOpcode
	}
	if c.disk = q.controller.namespace(c.Namespace()); c.disk == nil && (c.Opcode() != nvme.OpFlush || c.Namespace() != nvme.AllNamespaces) {
		return nvme.InvalidNamespace
	}
	switch c.Opcode() {
	case nvme.OpRead:
		op.Kind = target.Read
	case nvme.OpWrite:
		op.Kind = target.Write
	case nvme.OpCompare:
		op.Kind = target.Compare
	case nvme.OpWriteZeroes:
		op.Kind = target.Zero
	case nvme.OpReservationRegister, nvme.OpReservationAcquire, nvme.OpReservationRelease, nvme.OpReservationReport:
		if c.disk.Shared != nil {
			return nvme.InvalidOpcode
		}
		return nvme.Success
	default:
		return nvme.Success
	}
	var err error
	if op.Offset, op.Length, err = c.disk.Span(c.Blocks()); err == nil && !c.inline {
		err = q.lane.Check(c.disk, op.Kind, op.Offset, op.Length)
	}
	switch {
	case err != nil:
		return statuses.Of(err, op.Kind)
	case op.Kind != target.Zero && op.Length > maxTransfer:
		return nvme.InvalidField
	case op.Kind != target.Zero && op.Length != int64(c.sgl.Length):
		return nvme.InvalidDataLength
	}
	bits := c.Dword(12)
	op.FUA = bits&nvme.BitFUA != 0 || q.controller.writeThrough.Load()
	op.Deallocate = bits&nvme.BitDeallocate != 0
	return nvme.Success
}

func (c *command) executeIO() {
	switch c.Opcode() {
	case nvme.OpRead, nvme.OpWrite, nvme.OpCompare, nvme.OpWriteZeroes:
		if c.pair != nil {
			c.pair.arrived(c)
			return
		}
		c.op.Data, c.op.Transient, c.op.MayLend, c.op.Done = c.data, c.inline, true, (*ioDone)(c)
		c.queue.lane.Submit(c.disk, &c.op)
	case nvme.OpFlush:
		if c.disk == nil {
			c.queue.onEveryDisk(target.Flush, func(err error) { c.finish(err, target.Flush) })
		} else {
			c.submit(target.Op{Kind: target.Flush})
		}
	case nvme.OpDatasetManagement:
		c.deallocate()
	case nvme.OpReservationRegister, nvme.OpReservationAcquire, nvme.OpReservationRelease:
		c.changeReservation()
	case nvme.OpReservationReport:
		c.reportReservation()
	default:
		c.fail(nvme.InvalidOpcode)
	}
}

func (c *command) submit(op target.Op) {
	if c.op = op; op.Done == nil {
		c.op.Done = (*ioDone)(c)
	}
	c.queue.lane.Submit(c.disk, &c.op)
}

type ioDone command

func (d *ioDone) Finished(err error) {
	if c := (*command)(d); err == nil && c.op.Kind == target.Read {
		c.complete(nvme.Success, 0, c.op.Data)
	} else {
		c.finish(err, c.op.Kind)
	}
}

func (c *command) finish(err error, kind target.Kind) {
	status := statuses.Of(err, kind)
	if status == nvme.AbortedQueueDeleted && c.aborted {
		status = nvme.AbortRequested
	}
	c.complete(status, 0, rdma.Local{})
}

var statuses = target.Statuses[nvme.Status]{
	ByCause: map[error]nvme.Status{
		target.ErrOutOfRange: nvme.OutOfRange, target.ErrReadOnly: nvme.WriteProtected,
		target.ErrMiscompare: nvme.CompareFailure, target.ErrAborted: nvme.AbortedQueueDeleted,
		target.ErrRemoved: nvme.InvalidNamespace, reservation.ErrConflict: nvme.ReservationConflict,
	},
	Refused: nvme.InvalidField, NoSpace: nvme.CapacityExceeded,
	ReadFault: nvme.ReadError, WriteFault: nvme.WriteFault, ReserveFault: nvme.InternalError,
}

// deallocate checks all ranges of a Dataset Management command, and then discards them in turn.
func (c *command) deallocate() {
	size := (int(c.Dword(10)&0xff) + 1) * nvme.DSMRangeSize
	if len(c.data.Bytes) < size { // Linux sends the whole 4 KiB list
		c.fail(nvme.InvalidDataLength)
		return
	}
	if c.Dword(11)&nvme.BitDSMDeallocate == 0 {
		c.succeed(0) // the other attributes are hints
		return
	}
	var extents []target.Extent
	for r := range slices.Chunk(c.data.Bytes[:size], nvme.DSMRangeSize) {
		offset, length, err := c.disk.Span(nvme.Range(r))
		if err != nil {
			c.finish(err, target.Discard)
			return
		}
		extents = append(extents, target.Extent{Offset: offset, Length: length})
	}
	c.queue.lane.DiscardAll(c.disk, &c.op, extents, (*ioDone)(c))
}

// onEveryDisk runs an operation without a range on all namespaces, and reports the first failure.
func (q *queue) onEveryDisk(kind target.Kind, done func(error)) {
	var first error
	left := 1
	count := engine.CompleterFunc(func(err error) {
		if first == nil {
			first = err
		}
		if left--; left == 0 {
			done(first)
		}
	})
	for _, disk := range q.controller.disks() {
		if disk != nil {
			left++
			q.lane.Submit(disk, &target.Op{Kind: kind, Done: count})
		}
	}
	count(nil)
}
