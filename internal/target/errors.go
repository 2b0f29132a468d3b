package target

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/reservation"
)

// The ways in which an operation can fail, besides reservation's errors and the volume's own.
var (
	ErrOutOfRange = errors.New("the range is outside the volume")
	ErrUnaligned  = errors.New("the range is not whole blocks")
	ErrReadOnly   = errors.New("the volume is read-only")
	ErrMiscompare = errors.New("the data differs")
	ErrAborted    = errors.New("the operation was aborted")
	ErrRemoved    = errors.New("the volume was removed")
	ErrShared     = errors.New("the operation is not offered on a volume that gateways share")

	errPanicked = errors.New("the volume panicked")
)

// IsVolumeFault tells a failure of the storage from a refusal of what the host asked.
func IsVolumeFault(err error) bool {
	return !slices.ContainsFunc([]error{
		ErrOutOfRange, ErrUnaligned, ErrReadOnly, ErrMiscompare, ErrAborted, ErrRemoved, ErrShared, reservation.ErrConflict,
		reservation.ErrInvalidRelease, reservation.ErrInvalidKey, reservation.ErrInvalidType, reservation.ErrFull,
	}, func(refusal error) bool { return errors.Is(err, refusal) })
}

// Statuses is how a protocol reports the outcomes of operations. Success is the zero S.
type Statuses[S any] struct {
	// ByCause has the errors for which the protocol has a status of their own, and Refused is for other refusals.
	ByCause map[error]S
	Refused S
	// These are for failures of the storage. A ReserveFault is one to store a reservation.
	NoSpace, ReadFault, WriteFault, ReserveFault S
}

// Of returns the status of an operation that ended with err.
func (s *Statuses[S]) Of(err error, kind Kind) (status S) {
	if err != nil {
		status = s.ofFailure(err, kind)
	}
	return status
}

func (s *Statuses[S]) ofFailure(err error, kind Kind) S {
	for cause, status := range s.ByCause {
		if errors.Is(err, cause) {
			return status
		}
	}
	switch {
	case !IsVolumeFault(err):
		return s.Refused
	case errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT):
		return s.NoSpace
	case kind < Write:
		return s.ReadFault
	case kind == Reserve:
		return s.ReserveFault
	}
	return s.WriteFault
}
