// Package offheap allocates page-aligned memory that the garbage collector neither scans nor frees, so
// that the kernel or a card may hold its address. Pages cost nothing until they are touched.
package offheap

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Alloc returns size zero bytes.
func Alloc(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	return memory, nil
}

// Free releases exactly what Alloc returned. Nothing may refer to it any more.
func Free(memory []byte) {
	if err := unix.Munmap(memory); err != nil {
		panic("offheap: freeing memory that was not allocated: " + err.Error())
	}
}
