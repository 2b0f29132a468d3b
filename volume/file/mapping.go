package file

import (
	"math/bits"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

var pageShift = bits.TrailingZeros(uint(os.Getpagesize()))

// mapping is the memory of a file in tmpfs, with a bit for each page that exists. Touching a hole would
// allocate it, or fault on a full file system, so holes go through system calls. A nil mapping maps nothing.
type mapping struct {
	memory  []byte
	present []atomic.Uint64
}

func inMemory(fd int) bool {
	var system unix.Statfs_t
	return unix.Fstatfs(fd, &system) == nil && system.Type == unix.TMPFS_MAGIC
}

// newMapping maps the file as it is now. It is only a speed-up, so any failure gives nil.
func newMapping(f *File) *mapping {
	const maxSize = 1 << 40 // bounds the bitmap of a huge sparse file
	access := unix.PROT_READ | unix.PROT_WRITE
	if f.geometry.ReadOnly {
		access = unix.PROT_READ
	}
	memory, err := unix.Mmap(f.fd, 0, int(min(f.Size(), maxSize)), access, unix.MAP_SHARED)
	if err != nil {
		return nil
	}
	m := &mapping{memory: memory, present: make([]atomic.Uint64, len(memory)>>pageShift/64+1)}
	for offset := int64(0); offset < int64(len(memory)); {
		length, hole, err := f.Extent(offset)
		if err != nil {
			break
		}
		if !hole {
			m.written(offset, length)
		}
		offset += length
	}
	return m
}

// pages returns the mapped pages that a range touches, as first and one past the last.
func (m *mapping) pages(offset, length int64) (first, end int64) {
	if m == nil || length == 0 {
		return 0, 0
	}
	return offset >> pageShift, (min(offset+length, int64(len(m.memory)))-1)>>pageShift + 1
}

func (m *mapping) written(offset, length int64) {
	for page, end := m.pages(offset, length); page < end; page++ {
		m.present[page/64].Or(1 << (page % 64))
	}
}

func (m *mapping) punched(offset, length int64) {
	for page, end := m.pages(offset, length); page < end; page++ {
		m.present[page/64].And(^uint64(1 << (page % 64)))
	}
}

func (m *mapping) slice(offset int64, length int) []byte {
	if m == nil || offset+int64(length) > int64(len(m.memory)) {
		return nil
	}
	for page, end := m.pages(offset, int64(length)); page < end; page++ {
		if m.present[page/64].Load()&(1<<(page%64)) == 0 {
			return nil
		}
	}
	return m.memory[offset:][:length:length]
}

func (m *mapping) close() {
	if m != nil {
		_ = unix.Munmap(m.memory) // fails only if it is already gone
		m.memory = nil
	}
}
