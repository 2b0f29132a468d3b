package stream

import (
	"runtime"
	"slices"
	"sort"

	"github.com/millrace-storage/millrace/internal/offheap"
)

const (
	pageSize, lineSize = 4096, 64
	// minWarmed is the least output that has enough pages to overlap.
	minWarmed = 4 * pageSize
	// minStreamed is the least slice whose every cache line is fetched ahead.
	minStreamed = 32 << 10
)

// warm reads ahead in the lent memory among iovs[from:to], which is seldom cached. The kernel's copy would wait
// for each page's translation in turn, where the processor overlaps loads that follow each other closely.
func (s *Stream) warm(from, to int) {
	defer func() { _ = recover() }() // a mapped file has shrunk, which the send reports
	lent := s.volatile[sort.SearchInts(s.volatile, from):sort.SearchInts(s.volatile, to)]
	var sum byte
	for _, i := range slices.Backward(lent) { // so that what is copied first is still in the nearest cache
		if p := bytesOf(s.iovs[i]); len(p) < minStreamed {
			sum |= offheap.Sample(p, pageSize)
		} else {
			sum |= readLines(p)
		}
	}
	runtime.KeepAlive(sum)
}

func readLines(p []byte) (sum byte) {
	for ; len(p) >= pageSize; p = p[pageSize:] {
		sum |= p[min(pageSize, len(p)-1)] // starts the next page's translation
		for page, at := (*[pageSize]byte)(p), 0; at < pageSize; at += 4 * lineSize {
			sum |= page[at] | page[at+lineSize] | page[at+2*lineSize] | page[at+3*lineSize]
		}
	}
	return sum
}
