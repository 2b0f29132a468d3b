// Package pageset keeps one bit for each memory page of a volume.
package pageset

import (
	"math/bits"
	"os"
	"sync/atomic"
)

// maxSize bounds the set of a huge sparse volume.
const maxSize = 1 << 40

var pageShift = bits.TrailingZeros(uint(os.Getpagesize()))

// Set is safe for concurrent use. Ranges are in bytes, and stand for every page that they touch.
type Set struct {
	words []atomic.Uint64
	size  int64
}

// New returns an empty set for up to size bytes. Pages beyond Size are never in it.
func New(size int64) *Set {
	size = min(size, maxSize)
	return &Set{make([]atomic.Uint64, size>>pageShift/64+1), size}
}

// Size returns the bytes that the set covers.
func (s *Set) Size() int64 { return s.size }

// each calls f with the word and mask of each run of pages, until it returns false. It reports whether it never did.
func (s *Set) each(offset, length int64, f func(word *atomic.Uint64, mask uint64) bool) bool {
	if length = min(length, s.size-offset); length <= 0 {
		return true
	}
	for page, end := offset>>pageShift, (offset+length-1)>>pageShift+1; page < end; {
		count := min(end-page, 64-page%64)
		if !f(&s.words[page/64], (^uint64(0)>>(64-count))<<(page%64)) {
			return false
		}
		page += count
	}
	return true
}

// Add puts a range in the set.
func (s *Set) Add(offset, length int64) {
	s.each(offset, length, func(word *atomic.Uint64, mask uint64) bool {
		if word.Load()&mask != mask { // a store would take the line from the other cores
			word.Or(mask)
		}
		return true
	})
}

// Remove takes a range out of the set.
func (s *Set) Remove(offset, length int64) {
	s.each(offset, length, func(word *atomic.Uint64, mask uint64) bool { word.And(^mask); return true })
}

// HasAll reports whether a whole range is in the set.
func (s *Set) HasAll(offset, length int64) bool {
	return offset+length <= s.size && s.each(offset, length, func(word *atomic.Uint64, mask uint64) bool { return word.Load()&mask == mask })
}

// HasAny reports whether some of a range is in the set.
func (s *Set) HasAny(offset, length int64) bool {
	return !s.each(offset, length, func(word *atomic.Uint64, mask uint64) bool { return word.Load()&mask == 0 })
}
