package ublk

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/uring"
)

const (
	descriptorSize = int(unsafe.Sizeof(descriptor{}))
	// complaintInterval keeps a dead server from flooding the log.
	complaintInterval = 5 * time.Second
)

var errRemoved = errors.New("the device was removed")

// queue joins one of the kernel's queues to one of the volume's. A single thread serves both, so a request
// is never handed to another.
type queue struct {
	device *Device
	index  int
	remote *millrace.Queue

	ring        *uring.Ring
	descriptors []descriptor
	slots       [queueDepth]slot
	active      int // the slots that the kernel has not retired
	cause       error
	complained  time.Time
}

// slot is one tag. It either waits in the kernel for a request, or has one at the volume.
type slot struct {
	queue   *queue
	buffer  []byte
	request millrace.Request
}

// serve tells ready when the kernel can start, or why not, and returns once the device has stopped.
func (q *queue) serve(bufferSize int, ready chan<- error) error {
	// The driver takes a queue's commands from one thread only. Never unlocking ends that thread with this
	// goroutine, which is how the driver learns of a failure.
	runtime.LockOSThread()
	var undo []func()
	defer func() {
		for i := range undo {
			undo[len(undo)-1-i]()
		}
	}()
	err := q.prepare(bufferSize, func(f func()) { undo = append(undo, f) })
	if ready <- err; err != nil {
		return err
	}
	done := make([]*millrace.Request, queueDepth)
	for q.active > 0 && err == nil {
		if q.remote.Outstanding() > 0 {
			n, _ := q.remote.Wait(context.Background(), done) // fails only when its context ends
			for _, r := range done[:n] {
				q.slots[r.Tag].commit()
			}
		}
		err = q.ring.Enter(q.remote.Outstanding() == 0)
		q.ring.Poll()
	}
	for q.remote.Outstanding() > 0 { // they are using the buffers
		_, _ = q.remote.Wait(context.Background(), done)
	}
	return errors.Join(err, q.cause)
}

func (q *queue) prepare(bufferSize int, atEnd func(func())) (err error) {
	wholePages := func(size int) int { return (size + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }
	offset := int64(q.index * wholePages(maxQueueDepth*descriptorSize))
	shared, err := unix.Mmap(q.device.fd, offset, wholePages(queueDepth*descriptorSize), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("map a queue: %w", err)
	}
	atEnd(func() { _ = unix.Munmap(shared) })
	q.descriptors = unsafe.Slice((*descriptor)(unsafe.Pointer(&shared[0])), queueDepth)

	buffers, err := offheap.Alloc(queueDepth * bufferSize)
	if err != nil {
		return err
	}
	atEnd(func() { offheap.Free(buffers) })
	if q.ring, err = uring.New(nil, queueDepth, false); err != nil {
		return err
	}
	atEnd(q.ring.Close)
	stop, err := q.remote.WakeOn(q.ring.Descriptor())
	if err != nil {
		return err
	}
	atEnd(stop)
	for tag := range q.slots {
		q.slots[tag] = slot{queue: q, buffer: buffers[tag*bufferSize:][:bufferSize], request: millrace.Request{Tag: uint64(tag)}}
		q.slots[tag].send(fetch, 0)
		q.active++
	}
	return q.ring.Enter(false)
}

// send asks for the slot's next request. The ring has room for every slot.
func (s *slot) send(command uint32, result int32) {
	q, order := s.queue, binary.NativeEndian
	entry := q.ring.Next(s)
	entry.Op, entry.FD, entry.Offset = uring.OpCommand, int32(q.device.fd), uint64(command)
	order.PutUint16(entry.Command[0:], uint16(q.index))
	order.PutUint16(entry.Command[2:], uint16(s.request.Tag))
	order.PutUint32(entry.Command[4:], uint32(result))
	order.PutUint64(entry.Command[8:], uring.AddressOf(s.buffer))
}

// Completed takes a request from the kernel.
func (s *slot) Completed(result int32) {
	q := s.queue
	if result != 0 {
		if q.active--; unix.Errno(-result) != unix.ENODEV {
			q.cause = fmt.Errorf("ublk refused a command: %w", unix.Errno(-result))
		} else if q.cause == nil {
			q.cause = errRemoved
		}
		return
	}
	if s.request.Err = translate(q.descriptors[s.request.Tag], s.buffer, &s.request); s.request.Err != nil {
		s.commit()
	} else {
		q.remote.Submit(&s.request)
	}
}

func translate(d descriptor, buffer []byte, r *millrace.Request) error {
	r.Offset, r.Length, r.Data = int64(d.sector<<sectorShift), int64(d.sectors)<<sectorShift, nil
	r.FUA, r.Deallocate = d.operation&flagFUA != 0, d.operation&flagNoUnmap == 0
	switch d.operation & opMask {
	case opRead:
		r.Op, r.Data = millrace.Read, buffer[:r.Length]
	case opWrite:
		r.Op, r.Data = millrace.Write, buffer[:r.Length]
	case opFlush:
		r.Op, r.Offset = millrace.Flush, 0
	case opDiscard:
		r.Op = millrace.Discard
	case opWriteZeroes:
		r.Op = millrace.WriteZeroes
	default:
		return errors.ErrUnsupported
	}
	return nil
}

// commit gives the kernel the outcome of the slot's request.
func (s *slot) commit() {
	q, r := s.queue, &s.request
	if r.Err == nil {
		s.send(commitAndFetch, int32(len(r.Data)))
		return
	}
	if time.Since(q.complained) > complaintInterval {
		q.complained = time.Now()
		q.device.log.Error("I/O failed", "device", q.device.Path, "offset", r.Offset, "length", r.Length, "cause", r.Err)
	}
	s.send(commitAndFetch, -int32(errnoOf(r.Err)))
}

func errnoOf(err error) unix.Errno {
	switch {
	case errors.Is(err, millrace.ErrNoSpace):
		return unix.ENOSPC
	case errors.Is(err, millrace.ErrReserved):
		return unix.EBADE
	case errors.Is(err, errors.ErrUnsupported):
		return unix.EOPNOTSUPP
	}
	return unix.EIO
}
