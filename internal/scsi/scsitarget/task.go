package scsitarget

import (
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// MaxTransfer is the most data that one command moves.
const MaxTransfer = engine.MaxBuffer

// Attribute is a task's place among the others on its connection.
type Attribute uint8

// The task attributes.
const (
	Simple Attribute = iota
	Ordered
	HeadOfQueue
)

// Task is one command, from its arrival until its data is sent. It passes through start, admitted (it has
// its buffer), Fetched (it has its data), its command's execute, and complete.
type Task struct {
	// What the transport says of it:
	CDB       scsi.CDB
	LUN       scsi.LUN
	Tag       uint64
	Attribute Attribute
	Expected  uint32 // the length of the host's buffer
	Outbound  bool   // that buffer holds data for the target
	Remote    []rdma.Remote

	progress
	queue  *Queue
	slot   int // in queue.active
	buffer engine.Buffer
	staged engine.Buffer
	op     target.Op
}

// progress is the part of a task that starts as zero.
type progress struct {
	Result scsi.Result
	// Data is the buffer to fetch into, of which Received bytes are there.
	Data     rdma.Local
	Received int
	// Transfer is the transport's own.
	Transfer Transfer

	command      *command
	disk         *target.Disk
	wanted       int64  // the bytes that the CDB asks to move
	size         int    // the bytes of buffer that it needs
	immediate    []byte // data that came with the command
	kept         bool   // immediate outlives Submit
	fetching     bool
	aborted      bool
	blocksOthers bool
	whenGone     []func() // of those who have aborted it
}

// Transfer is what a transport keeps about a task.
type Transfer struct {
	Uncounted           bool // it took no place in the command window
	Damaged             bool // its data must not be used
	BurstEnd            int
	Tag, Bursts, NextSN uint32
}

func (t *Task) start() {
	if t.aborted {
		t.finish(scsi.TaskAborted)
		return
	}
	switch result := t.validate(); {
	case result != scsi.Good:
		t.finish(result)
	case t.size == 0:
		t.command.execute(t)
	case t.command.outbound && len(t.immediate) >= t.size:
		t.Data.Bytes = t.immediate[:t.size]
		t.command.execute(t)
	case t.queue.endpoint.Share.Claim(&t.buffer, t.size, (*admitted)(t)):
		(*admitted)(t).Finished(nil)
	default:
		t.keepImmediate()
	}
}

func (t *Task) keepImmediate() {
	if len(t.immediate) > 0 && !t.kept {
		t.queue.endpoint.Vector.Stage(&t.staged, t.immediate)
		t.immediate, t.kept = t.staged.Bytes, true
	}
}

// validate refuses what it can before any data moves, in SAM-5's order of precedence.
func (t *Task) validate() scsi.Result {
	const naca = 0x04
	n := t.queue.nexus
	t.disk = n.disk(t.LUN)
	c, unknown := t.lookup(t.CDB[0], uint16(t.CDB.Action()))
	t.command = c
	if c == nil || c.access != anyLUN {
		if t.disk == nil {
			return scsi.NoSuchLUN
		}
		if attention := n.takeAttention(t.LUN); attention != scsi.Good {
			return attention
		}
	}
	switch {
	case c == nil:
		return unknown
	case t.CDB[t.CDB.Size()-1]&naca != 0:
		return scsi.InvalidField
	case c.access > anyHost && !c.access.grantedBy(t.disk.Reservations(), n.key.host):
		return scsi.ReservationConflict
	case c.prepare != nil:
		return c.prepare(t)
	}
	return scsi.Good
}

// room returns the length of the host's buffer in the command's direction.
func (t *Task) room() int64 {
	if t.Outbound != t.command.outbound {
		return 0
	}
	return int64(t.Expected)
}

// need asks for data from the host, without which the command cannot run.
func (t *Task) need(length int64) scsi.Result {
	if length > t.room() {
		return scsi.InvalidCommandUnit
	}
	t.wanted, t.size = length, int(length)
	return scsi.Good
}

type admitted Task

func (a *admitted) Finished(err error) {
	t := (*Task)(a)
	t.Data = t.buffer.Local
	if err != nil || t.aborted || !t.command.outbound {
		t.Fetched(err)
		return
	}
	t.Received, t.fetching = copy(t.Data.Bytes, t.immediate), true
	t.queue.transport.Fetch(t)
}

// Fetched continues a task whose data has arrived, or will not.
func (t *Task) Fetched(err error) {
	switch t.fetching = false; {
	case err != nil || t.aborted:
		t.finish(scsi.AbortedCommand)
	case t.Transfer.Damaged:
		t.finish(scsi.DataDamaged)
	default:
		t.command.execute(t)
	}
}

// submit runs an operation without data on the task's disk. Unless it has its own Done, the task ends with it.
func (t *Task) submit(op target.Op) {
	if t.op = op; op.Done == nil {
		t.op.Done = (*opDone)(t)
	}
	t.queue.lane.Submit(t.disk, &t.op)
}

// submitPrepared runs t.op, whose kind and range are set, on the task's data.
func (t *Task) submitPrepared() {
	t.op.Data, t.op.Transient = t.Data, t.size > 0 && t.buffer.Bytes == nil && !t.kept
	t.op.MayLend, t.op.Done = true, (*opDone)(t)
	t.queue.lane.Submit(t.disk, &t.op)
}

type opDone Task

func (d *opDone) Finished(err error) {
	t := (*Task)(d)
	if err == nil && t.op.Kind == target.Read {
		t.complete(t.op.Data.Slice(0, int(min(t.wanted, t.room()))))
	} else {
		t.finish(results.Of(err, t.op.Kind))
	}
}

var results = target.Statuses[scsi.Result]{
	ByCause: map[error]scsi.Result{
		target.ErrOutOfRange: scsi.OutOfRange, target.ErrReadOnly: scsi.WriteProtected,
		target.ErrMiscompare: scsi.DataDiffers, target.ErrAborted: scsi.AbortedCommand,
		target.ErrRemoved: scsi.NoSuchLUN, reservation.ErrConflict: scsi.ReservationConflict,
		reservation.ErrInvalidRelease: scsi.InvalidRelease, reservation.ErrInvalidKey: scsi.InvalidParameter,
		reservation.ErrFull: scsi.TooManyRegistrations,
	},
	Refused: scsi.InvalidField, NoSpace: scsi.NoSpace,
	ReadFault: scsi.ReadError, WriteFault: scsi.WriteError, ReserveFault: scsi.InternalFailure,
}

// reply answers with a page, cut to the CDB's allocation length and to the host's buffer.
func (t *Task) reply(page []byte, allocation uint32) {
	t.wanted = min(int64(len(page)), int64(allocation))
	size := int(min(t.wanted, t.room()))
	if size == 0 {
		t.finish(scsi.Good)
		return
	}
	t.claim(size, func() {
		copy(t.buffer.Bytes, page)
		t.complete(t.buffer.Local)
	})
}

// claim replaces the task's buffer, and goes on with then, unless the connection ends first.
func (t *Task) claim(size int, then func()) {
	granted := engine.CompleterFunc(func(err error) {
		if err != nil {
			t.finish(scsi.AbortedCommand)
		} else {
			then()
		}
	})
	if t.buffer.Release(); t.queue.endpoint.Share.Claim(&t.buffer, size, granted) {
		then()
	}
}

// finish ends a task that sends no data.
func (t *Task) finish(result scsi.Result) {
	if t.Result = result; result != scsi.Good && result != scsi.InvalidCommandUnit {
		t.wanted = 0
	}
	t.complete(rdma.Local{})
}

func (t *Task) succeed() { t.finish(scsi.Good) }

func (t *Task) complete(data rdma.Local) {
	q, whenGone := t.queue, t.whenGone
	// A command that the end of its connection or session cut short is for the next one to settle, since a
	// host would take a failure as final.
	if q.retire(t); t.aborted || t.Result == scsi.AbortedCommand || q.nexus.attachment.Ended() {
		q.transport.Drop(t)
		t.Release()
	} else {
		q.transport.Respond(t, data)
	}
	for _, tell := range whenGone {
		tell()
	}
	if q.dormant.Len() > 0 {
		q.wake()
	}
}

// Residual returns by how much the host's buffer exceeds the command's data. It is negative for an overflow.
func (t *Task) Residual() int64 {
	if t.wanted == 0 {
		return int64(t.Expected)
	}
	return t.room() - t.wanted
}

// AppendSense appends the sense data that belongs to t.Result, if any.
func (t *Task) AppendSense(to []byte) []byte {
	if t.Result.Status() != scsi.CheckCondition.Status() {
		return to
	}
	return t.Result.AppendSense(to, uint32(t.op.Mismatch))
}

// Release ends the task.
func (t *Task) Release() {
	t.staged.Release()
	t.buffer.Release()
	free := t.queue.free
	t.queue, t.disk, t.op.Data.Bytes, t.op.Func = nil, nil, nil, nil
	free.Put(t)
}

// Run releases the task, so that a transport can queue that without allocating.
func (t *Task) Run() { t.Release() }
