package target

import (
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/reservation"
)

// Counters is what a host has done.
type Counters struct {
	Reads        uint64 `json:"reads"`
	Writes       uint64 `json:"writes"`
	Others       uint64 `json:"others"`
	ReadBytes    uint64 `json:"read_bytes"`
	WrittenBytes uint64 `json:"written_bytes"`
	Errors       uint64 `json:"errors"`
	// Busy is the time that operations spent waiting for their volume, added up.
	Busy time.Duration `json:"busy_ns"`
}

// Add adds other to c.
func (c *Counters) Add(other Counters) {
	c.Reads += other.Reads
	c.Writes += other.Writes
	c.Others += other.Others
	c.ReadBytes += other.ReadBytes
	c.WrittenBytes += other.WrittenBytes
	c.Errors += other.Errors
	c.Busy += other.Busy
}

// Lane is one connection's way to the disks of its attachment. It is used only on that connection's loop.
type Lane struct {
	// Counters is kept by Submit. A protocol that bypasses it keeps them itself.
	Counters Counters

	attachment *Attachment
	endpoint   *engine.Endpoint
	lent       []lentSpan
}

type lentSpan struct {
	disk *Disk
	span span
}

// Check returns the error that an operation would get before it reached the volume, so that a protocol can
// refuse it before fetching its data.
func (l *Lane) Check(d *Disk, kind Kind, offset, length int64) error {
	if err := d.checkRange(kind, offset, length); err != nil {
		return err
	}
	if kind <= Flush && !d.Reservations().Allows(l.attachment.ID, kind >= Write) {
		return reservation.ErrConflict
	}
	return nil
}

func (d *Disk) checkRange(kind Kind, offset, length int64) error {
	switch {
	case kind >= Flush:
		return nil
	case offset < 0 || length < 0 || length > d.Size()-offset:
		return ErrOutOfRange
	case (offset|length)&int64(d.BlockSize-1) != 0:
		return ErrUnaligned
	case d.ReadOnly && kind.writes():
		return ErrReadOnly
	}
	return nil
}

// Submit checks an operation and runs it, after all earlier ones that overlap it.
func (l *Lane) Submit(d *Disk, op *Op) {
	op.lane, op.disk, op.started = l, d, l.endpoint.Vector.Now()
	op.aborted, op.written, op.pending, op.holder.span = false, false, false, span{}
	if err := d.checkRange(op.Kind, op.Offset, op.Length); err != nil {
		op.finish(err)
		return
	}
	if op.Kind < Flush {
		op.holder.span = spanOf(op.Offset, op.Length, op.Kind.writes())
	} else if op.Kind > Flush {
		op.holder.span = wholeDisk
	}
	op.holder.loop, op.holder.granted = l.endpoint.Vector.Loop, (*resumer)(op)
	if d.ranges.acquire(&op.holder) {
		op.run()
	} else {
		op.outliveSubmit()
	}
}

// Extent is a range of a disk, in bytes.
type Extent struct{ Offset, Length int64 }

// DiscardAll discards extents in turn, and then tells done. It uses op, whose Abort stops it, as a failure does.
func (l *Lane) DiscardAll(d *Disk, op *Op, extents []Extent, done engine.Completer) {
	*op = Op{Kind: Discard}
	op.Done = engine.CompleterFunc(func(err error) {
		if err == nil && op.aborted {
			err = ErrAborted
		}
		if err != nil || len(extents) == 0 {
			done.Finished(err)
			return
		}
		op.Offset, op.Length, extents = extents[0].Offset, extents[0].Length, extents[1:]
		l.Submit(d, op)
	})
	op.Done.Finished(nil)
}

// keepUntilFlushed holds a range while its memory is lent to the connection.
func (l *Lane) keepUntilFlushed(d *Disk, s span) {
	if len(l.lent) == 0 {
		l.endpoint.Vector.AfterFlush((*lentReturner)(l))
	}
	l.lent = append(l.lent, lentSpan{d, s})
}

type lentReturner Lane

func (l *lentReturner) Run() {
	for _, lent := range l.lent {
		lent.disk.ranges.release(lent.span)
	}
	l.lent = l.lent[:0]
}

func (l *Lane) count(op *Op, err error) {
	c := &l.Counters
	c.Busy += l.endpoint.Vector.Now() - op.started
	switch {
	case err != nil:
		c.Errors++
		if IsVolumeFault(err) {
			l.endpoint.Vector.Log().Error("I/O failed", "volume", op.disk.Name, "offset", op.Offset, "length", op.Length, "cause", err)
		}
	case op.Kind == Read:
		c.Reads++
		c.ReadBytes += uint64(op.Length)
	case op.Kind == Write:
		c.Writes++
		c.WrittenBytes += uint64(op.Length)
	default:
		c.Others++
	}
}
