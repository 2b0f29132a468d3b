package target

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/volume"
)

// reaper is a vector's watch on a volume.Starter, which lasts while it has transfers there. One of the
// vectors that watch is woken, and reaps for all.
type reaper struct {
	starter  volume.Starter
	inFlight int
}

func (r *reaper) Ready(reactor.Events) { r.starter.Reap() }

func (d *Disk) reaperOn(v *engine.Vector) *reaper {
	r, ok := d.reapers.Load(v)
	if !ok {
		r = &reaper{starter: d.starter}
		d.reapers.Store(v, r)
	}
	return r.(*reaper)
}

func (op *Op) runOnStarter() bool {
	starter, v := op.disk.starter, op.lane.endpoint.Vector
	if starter == nil || op.Kind == Write && op.FUA {
		return false
	}
	r := op.disk.reaperOn(v)
	if r.inFlight == 0 && v.Watch(starter.Signal(), unix.EPOLLIN|unix.EPOLLEXCLUSIVE, r) != nil {
		return false
	}
	r.inFlight++
	v.SleepWhenIdle()
	if op.outliveSubmit(); op.Kind == Write {
		starter.StartWrite(op.Data.Bytes, op.Offset, (*started)(op))
	} else {
		starter.StartRead(op.Data.Bytes, op.Offset, (*started)(op))
	}
	return true
}

type started Op

// Finished is called on any vector.
func (s *started) Finished(err error) {
	s.err = err
	s.lane.endpoint.Vector.Post(s)
}

func (s *started) Run() {
	v := s.lane.endpoint.Vector
	r := s.disk.reaperOn(v)
	if r.inFlight--; r.inFlight == 0 {
		v.Unwatch(r.starter.Signal())
		r.starter.Reap() // this vector may be the only one that was woken
	} else {
		v.SleepWhenIdle()
	}
	(*Op)(s).finish(s.err)
}
