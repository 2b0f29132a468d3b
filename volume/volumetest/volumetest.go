// Package volumetest checks that a volume does what a server relies on.
package volumetest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace/volume"
)

// MinSize is the least size of a volume under test.
const MinSize = 4 << 20

// Options describes what a volume does not promise.
type Options struct {
	// Forgetful says that it drops writes and reads as zeros, like a null device.
	Forgetful bool
}

// subject is a volume and a model of its first MinSize bytes.
type subject struct {
	*testing.T
	Options
	volume volume.Volume
	block  int64
	model  []byte
	random *rand.Rand
}

// Run tests the required methods and each optional one that the volume has. For every subtest, open returns a
// writable volume of at least MinSize bytes, whose contents are destroyed.
func Run(t *testing.T, open func(*testing.T) volume.Volume, options Options) {
	for name, check := range map[string]func(*subject){
		"Geometry": (*subject).geometry, "ReadsWhatWasWritten": (*subject).readsWhatWasWritten, "End": (*subject).end,
		"Concurrency": (*subject).concurrency, "ZeroesAndDiscards": (*subject).zeroesAndDiscards, "Grow": (*subject).grow,
	} {
		t.Run(name, func(t *testing.T) {
			s := &subject{T: t, Options: options, volume: open(t), model: make([]byte, MinSize), random: rand.New(rand.NewPCG(1, 2))}
			if s.block = int64(max(volume.GeometryOf(s.volume).BlockSize, 512)); s.volume.Size() < MinSize {
				t.Fatalf("the volume has %d bytes, and the tests need %d", s.volume.Size(), MinSize)
			}
			s.write(s.volume.WriteAt, 0, s.noise(MinSize))
			check(s)
			s.must(s.volume.Flush())
			s.verify()
		})
	}
}

func (s *subject) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *subject) noise(length int64) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{byte(s.random.Uint32())}).Read(data) // never fails
	return data
}

// span returns a random range of whole blocks.
func (s *subject) span() (offset, length int64) {
	blocks := 1 + s.random.Int64N(256<<10/s.block)
	return s.random.Int64N(MinSize/s.block-blocks+1) * s.block, blocks * s.block
}

func (s *subject) write(writeAt func([]byte, int64) (int, error), offset int64, data []byte) {
	if n, err := writeAt(data, offset); n != len(data) || err != nil {
		s.Errorf("writing %d bytes at %d: wrote %d: %v", len(data), offset, n, err)
	}
	if !s.Forgetful && offset < MinSize {
		copy(s.model[offset:], data)
	}
}

func (s *subject) read(offset, length int64) []byte {
	s.Helper()
	data := bytes.Repeat([]byte{0xee}, int(length)) // a server's buffer holds other hosts' bytes
	if n, err := s.volume.ReadAt(data, offset); n != len(data) || err != nil && !errors.Is(err, io.EOF) {
		s.Fatalf("reading %d bytes at %d: read %d: %v", length, offset, n, err)
	}
	return data
}

// verify compares the model with every view that the volume offers.
func (s *subject) verify() {
	s.Helper()
	if !bytes.Equal(s.read(0, MinSize), s.model) {
		s.Fatal("the volume does not hold what was written")
	}
	if mapper, ok := s.volume.(volume.Mapper); ok {
		for range 100 {
			offset, length := s.span()
			if memory := mapper.Mapped(offset, int(length)); memory != nil && !bytes.Equal(memory, s.model[offset:][:length]) {
				s.Fatalf("the memory at %d is not what ReadAt returns", offset)
			}
		}
	}
	reporter, ok := s.volume.(volume.ExtentReporter)
	for offset := int64(0); ok && offset < MinSize; {
		length, hole, err := reporter.Extent(offset)
		s.must(err)
		if length < 1 || length > s.volume.Size()-offset {
			s.Fatalf("the extent at %d has %d bytes", offset, length)
		}
		if run := s.model[offset:min(offset+length, MinSize)]; hole && bytes.Count(run, []byte{0}) != len(run) {
			s.Fatalf("the hole at %d holds data", offset)
		}
		offset += length
	}
}

func (s *subject) geometry() {
	g := volume.GeometryOf(s.volume)
	if s.block&(s.block-1) != 0 || s.volume.Size()%s.block != 0 || int64(g.PhysicalBlockSize)%s.block != 0 || g.ReadOnly {
		s.Fatalf("%d bytes with the geometry %+v", s.volume.Size(), g)
	}
}

func (s *subject) readsWhatWasWritten() {
	writers := []func([]byte, int64) (int, error){s.volume.WriteAt}
	if durable, ok := s.volume.(volume.DurableWriter); ok {
		writers = append(writers, durable.WriteDurablyAt)
	}
	if mapper, ok := s.volume.(volume.Mapper); ok {
		writers = append(writers, func(p []byte, offset int64) (int, error) {
			if memory := mapper.Mapped(offset, len(p)); memory != nil {
				return copy(memory, p), nil
			}
			return s.volume.WriteAt(p, offset)
		})
	}
	for i := range 60 {
		offset, length := s.span()
		s.write(writers[i%len(writers)], offset, s.noise(length))
		if offset, length = s.span(); !bytes.Equal(s.read(offset, length), s.model[offset:][:length]) {
			s.Fatalf("%d bytes at %d are not what was written", length, offset)
		}
	}
}

func (s *subject) end() {
	size, data := s.volume.Size(), s.noise(s.block)
	if s.write(s.volume.WriteAt, size-s.block, data); s.Forgetful {
		clear(data)
	}
	if !bytes.Equal(s.read(size-s.block, s.block), data) || s.volume.Size() != size {
		s.Fatal("the last block was not kept, or the size changed")
	}
}

func (s *subject) concurrency() {
	const writers, part = 8, MinSize / 8
	var group sync.WaitGroup
	for w := range int64(writers) {
		data := s.noise(part)
		group.Go(func() {
			for at := int64(0); at < part; at += part / 8 {
				s.write(s.volume.WriteAt, w*part+at, data[at:][:part/8])
			}
			if err := s.volume.Flush(); err != nil {
				s.Error(err)
			}
		})
	}
	group.Wait()
}

func (s *subject) zeroesAndDiscards() {
	discarder, discards := s.volume.(volume.Discarder)
	for i := range 12 {
		offset, length := s.span()
		if i%3 < 2 {
			s.must(volume.WriteZeroes(s.volume, offset, length, i%3 == 1))
		} else if !discards {
			continue
		} else if s.must(discarder.Discard(offset, length)); !volume.GeometryOf(s.volume).DiscardZeroes {
			copy(s.model[offset:], s.read(offset, length)) // anything goes, but only within the range
			continue
		}
		clear(s.model[offset:][:length])
	}
}

func (s *subject) grow() {
	grower, ok := s.volume.(volume.Grower)
	if size := s.volume.Size(); ok {
		if err := grower.Grow(2 * size); err == nil && s.volume.Size() < 2*size {
			s.Fatal("Grow succeeded without growing")
		}
		if _ = grower.Grow(size / 2); s.volume.Size() < size { // an error or no effect will do
			s.Fatal("the volume shrank")
		}
	}
}
