package target

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/uring"
	"github.com/millrace-storage/millrace/volume"
)

// Kind is what an Op does.
type Kind uint8

// The kinds. From Write to Modify they change the volume.
const (
	Read    Kind = iota
	Compare      // with Data
	Inspect      // Func, which only reads
	Write
	CompareAndWrite // Expected, then Data
	Discard
	Zero
	Modify // Func, which may write
	Flush
	Reserve // Reservation, once all earlier operations on the disk have finished
	Barrier // nothing, once all earlier operations on the disk have finished
)

func (k Kind) writes() bool { return k >= Write && k <= Modify }

// Op is one operation on a disk. The protocol fills it in and leaves it alone until Done is told.
type Op struct {
	Kind Kind
	// FUA makes a change durable before it is done.
	FUA bool
	// Deallocate lets Zero free the storage.
	Deallocate bool
	// Transient says that Data is valid only during Submit. It is copied if that is not long enough.
	Transient bool
	// MayLend lets Read replace Data by the volume's own memory, marked Lent, if the connection can send that.
	MayLend        bool
	Offset, Length int64
	Data           rdma.Local // Length bytes
	Expected       []byte
	// Func runs on a worker, while the range is locked.
	Func        func(volume.Volume) error
	Reservation *reservation.Command // its Host is filled in
	// Done is told on the lane's loop, perhaps during Submit.
	Done engine.Completer
	// Mismatch is the index of the first differing byte, after ErrMiscompare.
	Mismatch int

	lane    *Lane
	disk    *Disk
	holder  rangeHolder
	staged  engine.Buffer
	started time.Duration
	err     error
	aborted bool
	written bool // only the flush of FUA is left
	pending bool // it has outlived Submit
}

// Abort makes an operation that is still waiting its turn fail with ErrAborted. One that has reached the
// volume runs to its end. Either way Done is told, and only then are its buffers free.
func (op *Op) Abort() { op.aborted = true }

// run starts an operation that holds its range.
func (op *Op) run() {
	d, lane := op.disk, op.lane
	switch {
	case d.closed.Load():
		op.finish(ErrRemoved)
	case op.Kind != Barrier && op.Kind != Reserve && (op.aborted || lane.attachment.ended.Load()):
		op.finish(ErrAborted)
	case op.Kind <= Flush && !d.Reservations().Allows(lane.attachment.ID, op.Kind >= Write):
		op.finish(reservation.ErrConflict)
	case d.Shared != nil && (op.Kind == Reserve || op.Kind == CompareAndWrite && op.Length > int64(d.BlockSize)):
		op.finish(ErrShared)
	case op.Kind == Barrier || op.Kind < Flush && op.Length == 0:
		op.finish(nil)
	case (op.Kind == Read || op.Kind == Write) && (op.runInMemory() || op.runOnRing() || op.runOnStarter()):
	default:
		op.runOnWorker()
	}
}

// resumer continues an operation that had to wait for its range.
type resumer Op

func (r *resumer) Run() { (*Op)(r).run() }

// outliveSubmit prepares for finishing later.
func (op *Op) outliveSubmit() {
	if op.pending {
		return
	}
	op.pending = true
	op.lane.endpoint.Hold()
	if op.Transient {
		op.lane.endpoint.Vector.Stage(&op.staged, op.Data.Bytes)
		op.Data = op.staged.Local
	}
}

func (op *Op) runInMemory() bool {
	d := op.disk
	var memory []byte
	if d.mapper != nil {
		memory = d.mapper.Mapped(op.Offset, int(op.Length))
	}
	switch {
	case memory == nil && !d.Immediate:
		return false
	case memory == nil:
		op.transferred(op.transfer())
	case op.Kind == Write:
		err := d.giving.reclaim(op.Offset, op.Length, op.started)
		if err == nil {
			err = guardedCopy(memory, op.Data.Bytes)
		}
		op.transferred(err)
	case op.MayLend && op.lane.endpoint.CanLend():
		op.Data = rdma.Local{Bytes: memory, Lent: true, Given: d.giving.give(op.Offset, op.Length, op.started)}
		op.lane.keepUntilFlushed(d, op.holder.span)
		op.holder.span = span{}
		op.finish(nil)
	default:
		op.finish(guardedCopy(op.Data.Bytes, memory))
	}
	return true
}

var errShrunk = errors.New("the file shrank while it was being served")

func guardedCopy(to, from []byte) error {
	if !offheap.Copy(to, from) {
		return errShrunk
	}
	return nil
}

func (op *Op) runOnRing() bool {
	d := op.disk
	if d.fd < 0 || (op.Offset|op.Length)%d.alignment != 0 {
		return false
	}
	ring := op.lane.endpoint.Vector.Ring()
	if ring == nil {
		return false
	}
	entry := ring.Next((*ringCompleter)(op))
	if entry == nil {
		return false
	}
	op.outliveSubmit()
	entry.Op, entry.FD, entry.Offset = uring.OpRead, int32(d.fd), uint64(op.Offset)
	if op.Kind == Write {
		entry.Op = uring.OpWrite
	}
	entry.SetBuffer(op.Data.Bytes)
	return true
}

type ringCompleter Op

// Completed leaves anything but plain success to a worker, which finishes a short transfer or gets the error.
func (r *ringCompleter) Completed(result int32) {
	if op := (*Op)(r); int64(result) == op.Length {
		op.transferred(nil)
	} else {
		op.runOnWorker()
	}
}

func (op *Op) transferred(err error) {
	if err != nil || !op.FUA || op.Kind != Write {
		op.finish(err)
		return
	}
	op.written, op.Transient = true, false
	op.runOnWorker()
}

func (op *Op) runOnWorker() {
	op.outliveSubmit()
	if !op.disk.workers.Submit(op.lane.endpoint.Vector.Loop, (*blockingPart)(op)) {
		op.finish(ErrRemoved)
	}
}

type blockingPart Op

func (b *blockingPart) Run() {
	op := (*Op)(b)
	defer func() {
		if cause := recover(); cause != nil {
			op.err = fmt.Errorf("%w: %v", errPanicked, cause)
		}
		op.lane.endpoint.Vector.Post((*workerResult)(op))
	}()
	op.err = op.runBlocking()
}

type workerResult Op

func (r *workerResult) Run() { (*Op)(r).finish(r.err) }

func (op *Op) runBlocking() (err error) {
	d := op.disk
	if op.Kind.writes() {
		if err := d.giving.reclaim(op.Offset, op.Length, op.started); err != nil {
			return err
		}
	}
	switch op.Kind {
	case Read, Write:
		if durable, ok := d.volume.(volume.DurableWriter); ok && op.FUA && op.Kind == Write && !op.written {
			return op.checkTransfer(durable.WriteDurablyAt(op.Data.Bytes, op.Offset))
		}
		if !op.written {
			err = op.transfer()
		}
	case Compare:
		err = op.compare(op.Data.Bytes)
	case CompareAndWrite:
		err = op.compareAndWrite()
	case Discard:
		if d.CanDiscard {
			err = d.volume.(volume.Discarder).Discard(op.Offset, op.Length)
		}
	case Zero:
		err = volume.WriteZeroes(d.volume, op.Offset, op.Length, op.Deallocate)
	case Inspect, Modify:
		err = op.Func(d.volume)
	case Reserve:
		op.Reservation.Host = op.lane.attachment.ID
		err = d.applyReservation(*op.Reservation)
	case Flush, Barrier:
	}
	if err == nil && !d.ReadOnly && (op.Kind == Flush || op.FUA && op.Kind.writes()) {
		err = d.flush()
	}
	return err
}

func (op *Op) transfer() error {
	if op.Kind == Read {
		return op.checkTransfer(op.disk.volume.ReadAt(op.Data.Bytes, op.Offset))
	}
	return op.checkTransfer(op.disk.volume.WriteAt(op.Data.Bytes, op.Offset))
}

// checkTransfer fails a short transfer, whose buffer would still hold another peer's bytes.
func (op *Op) checkTransfer(n int, err error) error {
	switch whole := int64(n) == op.Length; {
	case whole && errors.Is(err, io.EOF):
		return nil
	case !whole && err == nil:
		return io.ErrUnexpectedEOF
	}
	return err
}

func (op *Op) compare(expected []byte) error {
	stored := make([]byte, op.Length)
	if err := op.checkTransfer(op.disk.volume.ReadAt(stored, op.Offset)); err != nil {
		return err
	}
	if bytes.Equal(stored, expected) {
		return nil
	}
	for op.Mismatch = 0; stored[op.Mismatch] == expected[op.Mismatch]; {
		op.Mismatch++
	}
	return ErrMiscompare
}

func (op *Op) compareAndWrite() error {
	if op.disk.Shared == nil {
		if err := op.compare(op.Expected); err != nil {
			return err
		}
		return op.transfer()
	}
	if written, err := op.disk.Shared.CompareAndWriteAt(op.Expected, op.Data.Bytes, op.Offset); written || err != nil {
		return err
	}
	op.Mismatch = 0
	_ = op.compare(op.Expected) // only to find the byte, which another gateway may have changed again
	return ErrMiscompare
}

func (op *Op) finish(err error) {
	lane, pending := op.lane, op.pending
	op.disk.ranges.release(op.holder.span)
	lane.count(op, err)
	if err != nil && errors.Is(err, volume.ErrCutOff) {
		op.disk.cutOff.Store(true)
		lane.endpoint.Close(err)
		err = ErrAborted
	}
	if !pending {
		op.Done.Finished(err)
		return
	}
	op.staged.Release()
	op.Done.Finished(err)
	lane.endpoint.Unhold()
}
