package scsitarget

import (
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// Transport is all that differs between SRP, iSER and iSCSI.
type Transport interface {
	// Fetch fills t.Data from t.Received on, and then calls t.Fetched.
	Fetch(t *Task)
	// Cancel ends a Fetch early, if it can, by calling t.Fetched with an error.
	Cancel(t *Task)
	// Respond sends data, if there is any, and t's status. It calls t.Release when data is free.
	Respond(t *Task, data rdma.Local)
	// Drop takes the place of Respond for an aborted task, which the host must hear no more of.
	Drop(t *Task)
}

// Queue is one connection's tasks.
type Queue struct {
	server    *Server
	endpoint  *engine.Endpoint
	transport Transport
	free      *fifo.FreeList[Task]
	nexus     *Nexus // nil until Login
	lane      *target.Lane

	active    []*Task           // those not yet answered
	dormant   fifo.Queue[*Task] // those of them that an ordered task holds back
	ordered   int               // ordered tasks that are running
	waking    bool
	functions int // task management functions under way
}

// Init prepares a queue on a new connection.
func (q *Queue) Init(s *Server, endpoint *engine.Endpoint, t Transport) {
	q.server, q.endpoint, q.transport, q.free = s, endpoint, t, s.tasks[endpoint.Vector.Index]
}

// Active returns the number of tasks that have not been answered.
func (q *Queue) Active() int { return len(q.active) }

// Closed ends the queue. Its tasks finish in their own time, and none that has not reached a volume will.
func (q *Queue) Closed(error) {
	q.abort(func(*Task) bool { return true }, func(bool) {})
	q.Leave()
	q.lane.Close()
}

// NewTask returns a task for the transport to describe, and then to Submit or Refuse.
func (q *Queue) NewTask() *Task {
	t := q.free.Get()
	t.queue, t.slot, t.Remote = q, len(q.active), t.Remote[:0]
	t.progress = progress{}
	q.active = append(q.active, t)
	return t
}

// Submit starts a task. Its immediate data, at most Expected bytes, need be valid only during the call.
func (q *Queue) Submit(t *Task, immediate []byte) {
	t.immediate = immediate
	running := len(q.active) - q.dormant.Len() - 1
	if t.Attribute != HeadOfQueue && (q.dormant.Len() > 0 || q.mustWait(t, running)) {
		t.keepImmediate()
		q.dormant.Push(t)
		return
	}
	q.enable(t)
}

// Refuse answers a task that the transport cannot carry out.
func (t *Task) Refuse() { t.finish(scsi.InvalidCommandUnit) }

func (q *Queue) mustWait(t *Task, running int) bool {
	return q.ordered > 0 || t.Attribute == Ordered && running > 0
}

func (q *Queue) enable(t *Task) {
	if t.blocksOthers = t.Attribute == Ordered; t.blocksOthers {
		q.ordered++
	}
	t.start()
}

// retire frees a task's place.
func (q *Queue) retire(t *Task) {
	last := len(q.active) - 1
	q.active[last].slot, q.active[t.slot] = t.slot, q.active[last]
	if q.active = q.active[:last]; t.blocksOthers {
		q.ordered--
	}
}

// wake starts the dormant tasks whose turn has come.
func (q *Queue) wake() {
	if q.waking {
		return
	}
	q.waking = true
	for q.dormant.Len() > 0 && !q.mustWait(*q.dormant.At(0), len(q.active)-q.dormant.Len()) {
		q.enable(q.dormant.Pop())
	}
	q.waking = false
}
