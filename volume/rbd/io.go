package rbd

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/volume"
)

const (
	maxZeroing     = 1 << 30 // librbd returns the length as an int
	thickProvision = 1
)

var errShrunk = errors.New("the image shrank while it was being served")

// admit refuses a range that librbd would silently cut short.
func (m *Image) admit(offset, length int64) error {
	switch {
	case m.shrunk.Load():
		return errShrunk
	case offset < 0 || length < 0 || length > m.Size()-offset:
		return unix.EINVAL
	}
	return nil
}

// StartRead implements volume.Starter.
func (m *Image) StartRead(p []byte, offset int64, done volume.Completer) {
	m.startTransfer(lib.startRead, p, offset, done)
}

// StartWrite implements volume.Starter.
func (m *Image) StartWrite(p []byte, offset int64, done volume.Completer) {
	m.startTransfer(lib.startWrite, p, offset, done)
}

func (m *Image) startTransfer(function native.Func, p []byte, offset int64, done volume.Completer) {
	if err := m.admit(offset, int64(len(p))); err != nil || len(p) == 0 {
		done.Finished(err)
	} else {
		m.transfers.submit(function, p, offset, done)
	}
}

// Signal implements volume.Starter.
func (m *Image) Signal() int { return m.transfers.signal }

// Reap implements volume.Starter.
func (m *Image) Reap() { m.transfers.reap() }

func (m *Image) await(transfer func(handle, int64, int, []byte) int64, p []byte, offset int64) (int, error) {
	if err := m.admit(offset, int64(len(p))); err != nil || len(p) == 0 {
		return 0, err
	}
	result := transfer(m.image, offset, len(p), p)
	if err := check(result); err != nil || result == int64(len(p)) {
		return int(max(result, 0)), err
	}
	return int(result), errShrunk
}

// ReadAt implements io.ReaderAt.
func (m *Image) ReadAt(p []byte, offset int64) (int, error) {
	size := m.Size()
	n, err := m.await(lib.read, p[:min(int64(len(p)), max(size-offset, 0))], min(offset, size))
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAt implements io.WriterAt.
func (m *Image) WriteAt(p []byte, offset int64) (int, error) { return m.await(lib.write, p, offset) }

// WriteDurablyAt implements volume.DurableWriter.
func (m *Image) WriteDurablyAt(p []byte, offset int64) (int, error) { return m.WriteAt(p, offset) }

// Flush implements volume.Volume.
func (m *Image) Flush() error { return check(lib.flush(m.image)) }

// Discard implements volume.Discarder. It zeroes, since librbd's own discard skips unaligned parts.
func (m *Image) Discard(offset, length int64) error { return m.WriteZeroes(offset, length, true) }

// WriteZeroes implements volume.Zeroer.
func (m *Image) WriteZeroes(offset, length int64, deallocate bool) error {
	flags := int32(thickProvision)
	if deallocate {
		flags = 0
	}
	err := m.admit(offset, length)
	for end := offset + length; err == nil && offset < end; offset += maxZeroing {
		err = check(lib.zero(m.image, offset, min(end-offset, maxZeroing), flags, 0))
	}
	return err
}

// CompareAndWriteAt implements volume.Shared. It is one operation of the OSD that holds the block.
func (m *Image) CompareAndWriteAt(expected, data []byte, offset int64) (written bool, err error) {
	if len(expected) != len(data) {
		return false, unix.EINVAL
	}
	if err := m.admit(offset, int64(len(data))); err != nil {
		return false, err
	}
	if err = check(lib.compareAndWrite(m.image, offset, len(data), expected, data, new(uint64), 0)); errors.Is(err, unix.EILSEQ) {
		return false, nil
	}
	return err == nil, err
}
