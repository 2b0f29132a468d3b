package file

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/pageset"
)

// mapping is the memory of a file in tmpfs, with a bit for each page that exists. Touching a hole would
// allocate it, or fault on a full file system, so holes go through system calls. A nil mapping maps nothing.
type mapping struct {
	memory  []byte
	present *pageset.Set
}

func inMemory(fd int) bool {
	var system unix.Statfs_t
	return unix.Fstatfs(fd, &system) == nil && system.Type == unix.TMPFS_MAGIC
}

// newMapping maps the file as it is now. It is only a speed-up, so any failure gives nil.
func newMapping(f *File) *mapping {
	present := pageset.New(f.Size())
	access := unix.PROT_READ | unix.PROT_WRITE
	if f.geometry.ReadOnly {
		access = unix.PROT_READ
	}
	memory, err := unix.Mmap(f.fd, 0, int(present.Size()), access, unix.MAP_SHARED)
	if err != nil {
		return nil
	}
	m := &mapping{memory: memory, present: present}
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

func (m *mapping) written(offset, length int64) {
	if m != nil {
		m.present.Add(offset, length)
	}
}

func (m *mapping) punched(offset, length int64) {
	if m != nil {
		m.present.Remove(offset, length)
	}
}

func (m *mapping) slice(offset int64, length int) []byte {
	if m == nil || !m.present.HasAll(offset, int64(length)) {
		return nil
	}
	return m.memory[offset:][:length:length]
}

func (m *mapping) close() {
	if m != nil {
		_ = unix.Munmap(m.memory) // fails only if it is already gone
		m.memory = nil
	}
}
