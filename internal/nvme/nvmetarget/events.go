package nvmetarget

import (
	"slices"

	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/target"
)

// An event's result is its type, and the log page that tells more and that re-enables it when read.
const (
	eventNamespaces  = 2 | nvme.LogChangedNamespaces<<16
	eventReservation = 6 | nvme.LogReservation<<16
)

const maxReservationNotices = 255

type reservationNotice struct {
	number    uint64
	event     reservation.Event
	namespace uint32
}

// events is a controller's asynchronous events, and the logs behind them.
type events struct {
	requests []*command
	ready    []uint32 // not yet reported
	masked   []uint32 // reported or ready, with their log unread

	changedNamespaces []uint32
	notices           []reservationNotice
	noticeCount       uint64
}

func (e *events) await(request *command) {
	if len(e.requests) == maxEvents {
		request.fail(nvme.TooManyEvents)
		return
	}
	e.requests = append(e.requests, request)
	e.deliver()
}

func (e *events) raise(event uint32) {
	if !slices.Contains(e.masked, event) {
		e.masked, e.ready = append(e.masked, event), append(e.ready, event)
		e.deliver()
	}
}

func (e *events) deliver() {
	for len(e.requests) > 0 && len(e.ready) > 0 {
		e.requests[0].succeed(uint64(e.ready[0]))
		e.requests, e.ready = e.requests[1:], e.ready[1:]
	}
}

func (e *events) logRead(event uint32) {
	same := func(other uint32) bool { return other == event }
	e.masked, e.ready = slices.DeleteFunc(e.masked, same), slices.DeleteFunc(e.ready, same)
}

func (e *events) abort(id uint16) bool {
	i := slices.IndexFunc(e.requests, func(c *command) bool { return c.ID() == id })
	if i >= 0 {
		e.requests[i].fail(nvme.AbortRequested)
		e.requests = slices.Delete(e.requests, i, i+1)
	}
	return i >= 0
}

// cancel drops the requests unanswered, as a reset does.
func (e *events) cancel() {
	for _, request := range e.requests {
		request.retire()
		request.release()
	}
	e.requests = nil
}

// Changed implements target.Listener.
func (c *controller) Changed(change target.Change) {
	c.admin.endpoint.Vector.Post(reactor.Func(func() {
		if !c.admin.closed && c.admin.controller == c {
			c.record(change)
		}
	}))
}

func (c *controller) record(change target.Change) {
	e := &c.events
	namespace := uint32(slices.Index(c.disks(), change.Disk) + 1)
	switch change.Kind {
	case target.DisksChanged, target.Resized:
		if change.Disk == nil || slices.Contains(e.changedNamespaces, nvme.AllNamespaces) {
			e.changedNamespaces = []uint32{nvme.AllNamespaces}
		} else if at, listed := slices.BinarySearch(e.changedNamespaces, namespace); !listed && namespace != 0 {
			e.changedNamespaces = slices.Insert(e.changedNamespaces, at, namespace)
		}
		if c.features[featureKey{id: nvme.FeatureEvents}]&nvme.EventsNamespace != 0 {
			e.raise(eventNamespaces)
		}
	case target.ReservationChanged:
		if c.features[featureKey{nvme.FeatureReservationMask, namespace}]&(1<<change.Event) != 0 {
			return
		}
		if e.noticeCount++; len(e.notices) < maxReservationNotices {
			e.notices = append(e.notices, reservationNotice{e.noticeCount, change.Event, namespace})
		}
		e.raise(eventReservation)
	case target.DiskReset:
	}
}
