// Package memory has the volumes that keep nothing beyond the process: RAM, and one that forgets at once.
package memory

import (
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/volume"
)

// growthRoom is the address space kept behind a RAM volume, so that it can grow without moving.
const growthRoom = 16 << 30

var pageSize = int64(os.Getpagesize())

// RAM is a volume in memory. Only what has been written takes any, in steps of a huge page.
type RAM struct {
	memory []byte
	size   atomic.Int64
}

// New returns size zero bytes. The volume can grow to twice its size plus 16 GiB.
func New(size int64) (*RAM, error) {
	if size <= 0 || size > 1<<45 {
		return nil, fmt.Errorf("a memory volume of %d bytes is not possible", size)
	}
	memory, err := offheap.Alloc(int(2*size + growthRoom))
	if err != nil { // a limit on address space, or strict overcommit
		if memory, err = offheap.Alloc(int(size)); err != nil {
			return nil, err
		}
	}
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // random I/O misses the TLB less; not every kernel has it
	r := &RAM{memory: memory}
	r.size.Store(size)
	return r, nil
}

// Size implements volume.Volume.
func (r *RAM) Size() int64 { return r.size.Load() }

// Flush implements volume.Volume.
func (*RAM) Flush() error { return nil }

// Geometry implements volume.Describer.
func (*RAM) Geometry() volume.Geometry { return volume.Geometry{DiscardZeroes: true, Ephemeral: true} }

// Mapped implements volume.Mapper.
func (r *RAM) Mapped(offset int64, length int) []byte { return r.memory[offset:][:length:length] }

// Renew implements volume.Renewer.
func (r *RAM) Renew(offset int64, length int) error {
	var saved [64 << 10]byte
	for pages := range slices.Chunk(r.Mapped(offset, length), len(saved)) {
		copy(saved[:], pages)
		if err := unix.Madvise(pages, unix.MADV_DONTNEED); err != nil {
			return err
		}
		copy(pages, saved[:])
	}
	return nil
}

// ReadAt implements io.ReaderAt.
func (r *RAM) ReadAt(p []byte, offset int64) (int, error) {
	n, err := fit(len(p), offset, r.Size(), io.EOF)
	if n > 0 {
		copy(p, r.Mapped(offset, n))
	}
	return n, err
}

// WriteAt implements io.WriterAt.
func (r *RAM) WriteAt(p []byte, offset int64) (int, error) {
	n, err := fit(len(p), offset, r.Size(), unix.ENOSPC)
	if n > 0 {
		copy(r.Mapped(offset, n), p)
	}
	return n, err
}

// fit returns how much of a transfer lies within size, and short if that is not all.
func fit(length int, offset, size int64, short error) (int, error) {
	switch {
	case offset < 0:
		return 0, unix.EINVAL
	case int64(length) > size-offset:
		return int(max(size-offset, 0)), short
	}
	return length, nil
}

// Discard implements volume.Discarder. Whole pages go back to the system.
func (r *RAM) Discard(offset, length int64) error {
	end := offset + length
	first, last := (offset+pageSize-1)&^(pageSize-1), end&^(pageSize-1)
	if first >= last {
		clear(r.memory[offset:end])
		return nil
	}
	clear(r.memory[offset:first])
	clear(r.memory[last:end])
	return unix.Madvise(r.memory[first:last], unix.MADV_DONTNEED)
}

// WriteZeroes implements volume.Zeroer.
func (r *RAM) WriteZeroes(offset, length int64, _ bool) error { return r.Discard(offset, length) }

// Grow implements volume.Grower.
func (r *RAM) Grow(size int64) error {
	if size < r.Size() || size > int64(len(r.memory)) {
		return fmt.Errorf("this memory volume can have %d to %d bytes, not %d", r.Size(), len(r.memory), size)
	}
	r.size.Store(size)
	return nil
}

// Close frees the memory.
func (r *RAM) Close() error {
	if r.memory != nil {
		r.size.Store(0)
		offheap.Free(r.memory)
		r.memory = nil
	}
	return nil
}
