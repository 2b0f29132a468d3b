package millrace

import "github.com/millrace-storage/millrace/internal/initiator"

// Queue keeps many requests in flight for one goroutine, without allocating:
//
//	Submit(r *Request)                       adds a request, which leaves with the next Poll or Wait
//	Poll(done []*Request) int                reaps finished requests, and never waits
//	Wait(ctx, done []*Request) (int, error)  reaps at least one, unless ctx ends or none is outstanding
//	Outstanding() int                        counts the requests not yet reaped
//	WakeOn(fd int) (stop func(), err error)  makes Wait return early when fd has something new to read
//
// Requests finish in any order.
type Queue = initiator.Queue

// Request is one operation on a Queue: Op, Offset, and Data or Length, in whole blocks and within the limits
// in Info. Set FUA for a durable write. Tag is the caller's own, and Err is the outcome. From Submit until it
// is reaped or the device is closed, a request and its Data belong to the queue.
type Request = initiator.Request

// Op is the kind of a Request.
type Op = initiator.Op

// The operations. The Data of a CompareAndWrite is the expected bytes followed by the new ones.
const (
	Read            = initiator.Read
	Write           = initiator.Write
	Flush           = initiator.Flush
	Discard         = initiator.Discard
	WriteZeroes     = initiator.WriteZeroes
	CompareAndWrite = initiator.CompareAndWrite
)

// Queue returns a new queue on one of the device's nr_io_queues event-driven connections, counted from 0.
func (d *Device) Queue(index int) (*Queue, error) { return d.session.Queue(index, false) }

// PollQueue returns a new queue on one of the device's nr_poll_queues connections. Its Wait never sleeps.
func (d *Device) PollQueue(index int) (*Queue, error) { return d.session.Queue(index, true) }
