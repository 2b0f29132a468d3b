package rbd

import (
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// seats is how many gateways an image can have. Gateways of all releases must agree on it, and on the locks' names.
	seats = 32
	// seatLease is how long a gateway that has crashed keeps its seat.
	seatLease = 30 * time.Second
	mayRenew  = 1
)

// seat is a number that no other gateway of an image has. It is a lease on a RADOS lock of that name, which
// lives on the image's header and so goes with the image. Such locks are advisory, and hinder no I/O.
type seat struct {
	number         atomic.Int32
	pool           handle
	object, cookie string
	held           bool
}

func lockName(number int32) string { return fmt.Sprint("millrace.seat.", number) }

func (s *seat) lock(number int32) error {
	lease := unix.NsecToTimeval(seatLease.Nanoseconds())
	return check(lib.lock(s.pool, s.object, lockName(number), s.cookie, "a Millrace gateway", &lease, mayRenew))
}

// claim takes a free seat. A user who may only read the pool can lock nothing, and takes a random one.
func (s *seat) claim(pool handle, imageID string, readOnly bool) error {
	s.pool, s.object, s.cookie = pool, "rbd_header."+imageID, rand.Text()
	s.number.Store(mathrand.N[int32](seats))
	err := s.search()
	if readOnly && (errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES)) {
		return nil
	}
	s.held = err == nil
	return err
}

// search starts at the present number, and so keeps it if it can.
func (s *seat) search() error {
	for i := range int32(seats) {
		number := (s.number.Load() + i) % seats
		if err := s.lock(number); err == nil {
			s.number.Store(number)
			return nil
		} else if !errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("cannot register as a gateway: %w", err)
		}
	}
	return fmt.Errorf("the image has %d gateways already: stop one, or wait %v if one has crashed", seats, seatLease)
}

func (s *seat) renew() {
	if s.held {
		_ = s.search() // it is tried again, and I/O reports a cluster that fails
	}
}

func (s *seat) leave() {
	if s.held {
		lib.unlock(s.pool, s.object, lockName(s.number.Load()), s.cookie) // or else the lease runs out
	}
}
