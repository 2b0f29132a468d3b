package stream

import (
	"runtime"
	"sort"
)

const (
	pageSize = 4096
	// minStreamed is the least slice whose every cache line is fetched ahead.
	minStreamed = 32 << 10
)

// warm reads ahead in the lent memory among iovs[from:to], which is seldom cached. The kernel's copy would wait
// for each page's translation in turn, where the processor overlaps those of loads that follow each other closely.
func (s *Stream) warm(from, to int) {
	defer func() { _ = recover() }() // a mapped file has shrunk, which the send reports
	lent := s.volatile[sort.SearchInts(s.volatile, from):sort.SearchInts(s.volatile, to)]
	var sum byte
	for _, i := range lent {
		for p, at := bytesOf(s.iovs[i]), 0; at < len(p); at += pageSize {
			sum |= p[at]
		}
	}
	for _, i := range lent {
		if p := bytesOf(s.iovs[i]); len(p) >= minStreamed {
			for ; len(p) >= 512; p = p[512:] {
				sum |= p[0] | p[64] | p[128] | p[192] | p[256] | p[320] | p[384] | p[448]
			}
		}
	}
	runtime.KeepAlive(sum)
}
