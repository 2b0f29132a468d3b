package scsitarget

import (
	"errors"
	"maps"
	"slices"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// MaxFunctions bounds the task management functions under way on one connection.
const MaxFunctions = 4

// Function is a task management function.
type Function uint8

// The functions. Each host has a task set of its own, so CLEAR TASK SET is AbortTaskSet.
const (
	Unsupported Function = iota
	AbortTask
	AbortTaskSet
	ResetUnit
	ResetTarget
)

// Outcome is the answer to a Function.
type Outcome uint8

// The outcomes.
const (
	Complete Outcome = iota
	NoSuchTask
	NoSuchUnit
	NotSupported
	Rejected
)

// Manage runs a function, and calls done on the loop once no task that it aborts can touch a volume or the
// host's memory. Other hosts' tasks are not aborted: a reset waits for those that have begun.
func (q *Queue) Manage(f Function, lun scsi.LUN, tag uint64, done func(Outcome)) {
	disks := []*target.Disk{q.nexus.disk(lun)}
	switch {
	case f == Unsupported:
		done(NotSupported)
		return
	case q.functions == MaxFunctions:
		done(Rejected)
		return
	case f == ResetTarget:
		disks = q.nexus.disks()
	case disks[0] == nil && f != AbortTask:
		done(NoSuchUnit)
		return
	}
	q.functions++
	q.endpoint.Hold()
	finish := func(outcome Outcome) {
		q.functions--
		done(outcome)
		q.endpoint.Unhold()
	}
	match := func(t *Task) bool {
		return f == ResetTarget || t.LUN.Index() == lun.Index() && (f != AbortTask || t.Tag == tag)
	}
	q.abortInSession(match, func(found bool) {
		switch {
		case f >= ResetUnit:
			q.reset(disks, finish)
		case f == AbortTask && !found:
			finish(NoSuchTask)
		default:
			finish(Complete)
		}
	})
}

// Logout aborts all of q's tasks and leaves the session, and then calls done.
func (q *Queue) Logout(done func()) {
	q.abort(func(*Task) bool { return true }, func(bool) {
		q.Leave()
		done()
	})
}

// abortInSession is abort on each of the session's connections.
func (q *Queue) abortInSession(match func(*Task) bool, done func(found bool)) {
	q.server.mu.Lock()
	others := slices.DeleteFunc(slices.Collect(maps.Keys(q.nexus.queues)), func(other *Queue) bool { return other == q })
	q.server.mu.Unlock()
	left, foundAny := 1+len(others), false
	count := func(found bool) {
		foundAny = foundAny || found
		if left--; left == 0 {
			done(foundAny)
		}
	}
	report := func(found bool) { q.endpoint.Vector.Post(reactor.Func(func() { count(found) })) }
	for _, other := range others {
		if !other.endpoint.Vector.Post(reactor.Func(func() { other.abort(match, report) })) {
			count(false)
		}
	}
	q.abort(match, count)
}

// abort silences the tasks that match, and calls done when they are gone.
func (q *Queue) abort(match func(*Task) bool, done func(found bool)) {
	doomed := slices.DeleteFunc(slices.Clone(q.active), func(t *Task) bool { return !match(t) })
	left := 1 + len(doomed)
	count := func() {
		if left--; left == 0 {
			done(len(doomed) > 0)
		}
	}
	for _, t := range doomed {
		t.aborted, t.whenGone = true, append(t.whenGone, count)
		t.op.Abort()
	}
	for _, t := range doomed {
		if t.aborted && t.fetching { // an earlier Cancel may have let it finish
			q.transport.Cancel(t)
		}
	}
	count()
}

// reset drops each disk's RESERVE(6), and tells its hosts.
func (q *Queue) reset(disks []*target.Disk, done func(Outcome)) {
	switch {
	case len(disks) == 0:
		done(Complete)
	case q.nexus.attachment.Ended():
		done(Rejected)
	case disks[0] == nil:
		q.reset(disks[1:], done)
	default:
		next := engine.CompleterFunc(func(err error) {
			if err != nil && !errors.Is(err, target.ErrShared) {
				done(Rejected)
				return
			}
			q.server.catalog.Announce(target.Change{Kind: target.DiskReset, Disk: disks[0]}, nil)
			q.reset(disks[1:], done)
		})
		q.lane.Submit(disks[0], &target.Op{Kind: target.Reserve, Reservation: &reservation.Command{Action: reservation.LegacyReset}, Done: next})
	}
}
