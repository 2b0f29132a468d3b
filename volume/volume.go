// Package volume is the interface between a server and the storage that it serves.
//
// A [Volume] needs four methods. They may block, and are called from several goroutines at once, but never
// for overlapping ranges unless both calls read. The server has already checked ranges, alignment and
// read-only mode. Each further ability is an optional interface of its own; the server emulates what a
// volume lacks. Package volumetest checks an implementation.
package volume

import (
	"bytes"
	"errors"
	"io"
)

// Volume is a run of bytes.
type Volume interface {
	io.ReaderAt
	io.WriterAt
	// Size returns the length in bytes. It may grow, but never shrinks.
	Size() int64
	// Flush makes every write, discard and zeroing that has returned survive a power cut.
	Flush() error
}

// Discarder can give storage back.
type Discarder interface {
	// Discard says that a range is no longer needed. See Geometry.DiscardZeroes for what it then holds.
	Discard(offset, length int64) error
}

// Zeroer can zero a range faster than by writing it.
type Zeroer interface {
	// WriteZeroes makes a range read as zeros, and with deallocate may free its storage. It returns
	// errors.ErrUnsupported to have the zeros written instead.
	WriteZeroes(offset, length int64, deallocate bool) error
}

// DurableWriter can make one write durable at less cost than a Flush (force unit access, FUA).
type DurableWriter interface {
	WriteDurablyAt(p []byte, offset int64) (int, error)
}

// ExtentReporter knows where its holes are.
type ExtentReporter interface {
	// Extent describes the run of at least one byte that starts at offset. A hole reads as zeros.
	Extent(offset int64) (length int64, hole bool, err error)
}

// Grower can be enlarged on request.
type Grower interface {
	Grow(size int64) error
}

// Geometry describes a volume. Zero sizes mean no preference.
type Geometry struct {
	BlockSize         int // the smallest unit of I/O
	PhysicalBlockSize int
	OptimalIOSize     int
	ReadOnly          bool
	// DiscardZeroes says that a discarded range reads as zeros.
	DiscardZeroes bool
	// Ephemeral says that the contents end with the process, so that hosts must not take the next volume of
	// this name for the same one.
	Ephemeral bool
	// Immediate says that ReadAt and WriteAt never block, so that the server may call them from its event loops.
	Immediate bool
}

// Describer has a Geometry.
type Describer interface {
	Geometry() Geometry
}

// Mapper keeps its bytes in memory, which the server then reads and writes without calling it.
type Mapper interface {
	// Mapped returns the memory of a range, or nil if touching it could block or fail. It must not block.
	Mapped(offset int64, length int) []byte
}

// Renewer is a Mapper whose pages the server may send without a copy, since it can replace them afterwards.
type Renewer interface {
	// Renew puts new pages with the same contents behind a range of whole pages. It must not block.
	Renew(offset int64, length int) error
}

// Descriptor is backed by a file, which the server then reads and writes through io_uring.
type Descriptor interface {
	// Descriptor returns the open file, and what the offset, length and address of its I/O must be multiples of.
	Descriptor() (fd, alignment int)
}

// Starter reads and writes without a goroutine for each transfer, and so without a bound on their number.
// The server's event loops call its methods, several at once, and none of them may block.
type Starter interface {
	// StartRead and StartWrite tell done exactly once, at once or during a Reap, and use p until then. A
	// transfer that is not whole has failed.
	StartRead(p []byte, offset int64, done Completer)
	StartWrite(p []byte, offset int64, done Completer)
	// Signal returns a descriptor, such as an eventfd, that is readable while Reap has something to do.
	Signal() (fd int)
	// Reap reports all transfers that have ended, if there are any.
	Reap()
}

// Completer is told the end of a transfer. It does not block, or call the volume.
type Completer interface {
	Finished(err error)
}

// GeometryOf returns v's geometry, which is zero unless v is a Describer.
func GeometryOf(v Volume) Geometry {
	if d, ok := v.(Describer); ok {
		return d.Geometry()
	}
	return Geometry{}
}

// WriteZeroes zeroes a range of v in the best way that v has.
func WriteZeroes(v Volume, offset, length int64, deallocate bool) error {
	if z, ok := v.(Zeroer); ok {
		if err := z.WriteZeroes(offset, length, deallocate); !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	} else if d, ok := v.(Discarder); ok && deallocate && GeometryOf(v).DiscardZeroes {
		return d.Discard(offset, length)
	}
	return Fill(v, offset, length, []byte{0})
}

// Fill writes pattern repeatedly over a range of w. The length is a multiple of the pattern's.
func Fill(w io.WriterAt, offset, length int64, pattern []byte) error {
	const chunk = 1 << 20
	repeated := bytes.Repeat(pattern, max(1, int(min(length, chunk))/len(pattern)))
	for end := offset + length; offset < end; {
		part := repeated[:min(int64(len(repeated)), end-offset)]
		if n, err := w.WriteAt(part, offset); err != nil {
			return err
		} else if n < len(part) {
			return io.ErrShortWrite
		}
		offset += int64(len(part))
	}
	return nil
}
