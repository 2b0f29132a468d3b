package engine

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// SharedReceiveSize is the size of an SRQ's buffers: 8 KiB of immediate data behind any protocol's header.
const SharedReceiveSize = 9 << 10

const (
	minSRQEntries = 32
	maxSRQEntries = 1024
	// A software SRQ is refilled while its messages are parsed, so it needs few.
	softwareSRQEntries = 128
)

// receiveRing is the buffers of an SRQ or of one QP.
type receiveRing struct {
	queue       rdma.Receiver
	shared      rdma.SRQ // if it is one
	id          uint64
	count, size int
	memory      []byte
	region      rdma.Region
	key         uint32
}

func newReceiveRing(domain rdma.Domain, count, size int) (*receiveRing, error) {
	r := &receiveRing{count: count, size: size}
	if size == 0 {
		return r, nil
	}
	var err error
	if r.memory, r.region, err = allocateRegistered(domain, count*size, 0); err != nil {
		return nil, err
	}
	r.key = r.region.LocalKey()
	return r, nil
}

func (r *receiveRing) buffer(index int) []byte { return r.memory[index*r.size:][:r.size:r.size] }

// repost may come before the handler has read the buffer, since posts take effect only when it returns.
func (r *receiveRing) repost(index int) {
	r.queue.PostReceive(r.id|uint64(index), rdma.Local{Bytes: r.buffer(index), Key: r.key})
}

func (r *receiveRing) postAll(queue rdma.Receiver, id uint64) {
	r.queue, r.id = queue, id
	for index := range r.count {
		r.repost(index)
	}
}

func (r *receiveRing) free() {
	if r.region != nil {
		r.region.Close()
		offheap.Free(r.memory)
	}
}

// sharedReceives returns the station's SRQ, which is in the engine's shared domain.
func (s *station) sharedReceives() (*receiveRing, error) {
	if s.srq != nil {
		return s.srq, nil
	}
	v := s.vector
	domain, err := v.engine.shared.domain(s.device)
	if err != nil {
		return nil, err
	}
	ring, err := newReceiveRing(domain, s.srqEntries(), SharedReceiveSize)
	if err != nil {
		return nil, err
	}
	if ring.shared, err = domain.NewSRQ(ring.count); err != nil {
		ring.free()
		return nil, err
	}
	v.Call(func() {
		s.srq = ring
		ring.shared.Start(v.Loop)
		ring.postAll(ring.shared, idSharedReceive)
	})
	return ring, nil
}

// srqEntries lets all vectors' SRQs together take at most half of the locked-memory limit.
func (s *station) srqEntries() int {
	caps := s.device.Caps()
	if caps.Software {
		return softwareSRQEntries
	}
	entries := uint64(maxSRQEntries)
	var limit unix.Rlimit
	if unix.Geteuid() != 0 && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		vectors := min(len(s.vector.engine.vectors), caps.Vectors)
		entries = max(min(entries, limit.Cur/2/SharedReceiveSize/uint64(vectors)), minSRQEntries)
	}
	return min(int(entries), caps.MaxSRQ)
}
