package torture

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

const (
	blockSize  = 512
	diskBlocks = 4096
	diskSize   = diskBlocks * blockSize
)

// stamp names a write. Every word of a block derives from its stamp and its place, so a torn or misplaced
// block cannot pass for a good one.
type stamp uint64

const (
	zeros   stamp = 0
	garbage stamp = 1<<64 - 1
)

func (s stamp) fill(first, count int) []byte {
	data := make([]byte, count*blockSize)
	for at := 0; at < len(data) && s != zeros; at += 8 {
		word := uint64(s)
		if at%blockSize != 0 {
			word = (word<<24 + uint64(first*blockSize+at)) * 0x9e3779b97f4a7c15
		}
		binary.LittleEndian.PutUint64(data[at:], word)
	}
	return data
}

func stampsIn(data []byte, first int) (stamps []stamp) {
	for block := range slices.Chunk(data, blockSize) {
		s := stamp(binary.LittleEndian.Uint64(block))
		if !bytes.Equal(block, s.fill(first+len(stamps), 1)) {
			s = garbage
		}
		stamps = append(stamps, s)
	}
	return stamps
}

var errWrongData = errors.New("wrong data")

// model says what each block may hold. There are several answers after a discard or a failed write, until a
// read settles it.
type model [diskBlocks]struct {
	now      []stamp
	afterCut []stamp // if the power failed now
}

func newModel() *model {
	m := new(model)
	m.wrote(0, diskBlocks, zeros, true)
	return m
}

func (m *model) wrote(first, count int, s stamp, durably bool) {
	for i := first; i < first+count; i++ {
		if m[i].now = m[i].now[:0]; durably {
			m[i].afterCut = m[i].afterCut[:0]
		}
	}
	m.mayHaveWritten(first, count, s)
}

func (m *model) mayHaveWritten(first, count int, s stamp) {
	for i := first; i < first+count; i++ {
		m[i].now, m[i].afterCut = append(m[i].now, s), append(m[i].afterCut, s)
	}
}

func (m *model) flushed() {
	for i := range m {
		m[i].afterCut = append(m[i].afterCut[:0], m[i].now...)
	}
}

func (m *model) lostPower() {
	for i := range m {
		m[i].now = append(m[i].now[:0], m[i].afterCut...)
	}
}

func (m *model) read(first int, data []byte) error {
	for i, s := range stampsIn(data, first) {
		block := &m[first+i]
		if !slices.Contains(block.now, s) {
			return fmt.Errorf("%w: block %d holds write %d, and not one of %d", errWrongData, first+i, int64(s), block.now)
		}
		block.now = append(block.now[:0], s)
	}
	return nil
}
