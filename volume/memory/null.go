package memory

import (
	"fmt"
	"io"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/volume"
)

// Null reads as zeros and drops what is written. It measures everything but storage.
type Null struct{ size atomic.Int64 }

// NewNull returns a null volume.
func NewNull(size int64) *Null {
	n := &Null{}
	n.size.Store(size)
	return n
}

// Size implements volume.Volume.
func (n *Null) Size() int64 { return n.size.Load() }

// Flush implements volume.Volume.
func (*Null) Flush() error { return nil }

// Geometry implements volume.Describer.
func (*Null) Geometry() volume.Geometry { return volume.Geometry{DiscardZeroes: true, Immediate: true} }

// ReadAt implements io.ReaderAt.
func (n *Null) ReadAt(p []byte, offset int64) (int, error) {
	length, err := fit(len(p), offset, n.Size(), io.EOF)
	clear(p[:length])
	return length, err
}

// WriteAt implements io.WriterAt.
func (n *Null) WriteAt(p []byte, offset int64) (int, error) {
	return fit(len(p), offset, n.Size(), unix.ENOSPC)
}

// Discard implements volume.Discarder.
func (*Null) Discard(_, _ int64) error { return nil }

// WriteZeroes implements volume.Zeroer.
func (*Null) WriteZeroes(_, _ int64, _ bool) error { return nil }

// Extent implements volume.ExtentReporter.
func (n *Null) Extent(offset int64) (int64, bool, error) { return n.Size() - offset, true, nil }

// Grow implements volume.Grower.
func (n *Null) Grow(size int64) error {
	if size < n.Size() {
		return fmt.Errorf("this volume cannot shrink from %d to %d bytes", n.Size(), size)
	}
	n.size.Store(size)
	return nil
}

// Close implements io.Closer.
func (*Null) Close() error { return nil }
