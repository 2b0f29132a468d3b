package rpcserver

import (
	"testing"

	"github.com/millrace-storage/millrace/internal/oncrpc"
)

// FuzzAssembledSize checks that the chunks of an accepted call lie in order inside its buffer.
func FuzzAssembledSize(f *testing.F) {
	f.Add(uint16(100), uint32(100), uint32(5), uint32(100), uint32(7))
	f.Add(uint16(0), uint32(0), uint32(99), uint32(100), uint32(1<<31))
	f.Fuzz(func(t *testing.T, inline uint16, position1, length1, position2, length2 uint32) {
		reads := []oncrpc.ReadSegment{{Position: position1}, {Position: position2}}
		reads[0].Length, reads[1].Length = length1, length2
		size, start := int64(assembledSize(reads, int(inline))), int64(position2)
		if position1 == position2 {
			start += int64(length1)
		}
		if size != 0 && (size > maxMessage+8 || start < int64(position1)+int64(length1) || start+int64(length2) > size) {
			t.Errorf("%+v with %d bytes inline gives %d", reads, inline, size)
		}
	})
}
