package nvmetarget

import (
	"bytes"

	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/target"
)

// fusedPair is a Compare and the Write behind it. They pair by order of submission, and their data may
// arrive in any order. Both are answered together, once each has its data or has failed.
type fusedPair struct {
	halves   [2]*command // the second is nil if it never came
	statuses [2]nvme.Status
	data     [2][]byte
	pending  int
}

// fuse handles a command that is fused, or follows a first half.
func (q *queue) fuse(c *command) nvme.Status {
	if first := q.fuseFirst; first != nil && c.Fuse() == nvme.FuseSecond {
		q.fuseFirst = nil
		c.pair, first.pair.halves[1] = first.pair, c
		firstBlock, count := first.Blocks()
		if block, n := c.Blocks(); c.Opcode() != nvme.OpWrite || c.Namespace() != first.Namespace() || block != firstBlock || n != count {
			return nvme.InvalidField
		}
		return nvme.Success
	}
	q.breakFuse()
	switch {
	case c.Fuse() == 0:
		return nvme.Success
	case c.Fuse() == nvme.FuseSecond:
		return nvme.FusedMissing
	case c.Fuse() != nvme.FuseFirst || q.id == 0:
		return nvme.InvalidField
	}
	c.pair, q.fuseFirst = &fusedPair{halves: [2]*command{c}, pending: 2}, c
	switch {
	case c.Opcode() != nvme.OpCompare:
		return nvme.InvalidField
	case c.sgl.Length > maxFusedBytes:
		return nvme.AtomicUnitExceeded
	}
	return nvme.Success
}

// breakFuse fails a first half whose second will not come.
func (q *queue) breakFuse() {
	if first := q.fuseFirst; first != nil {
		q.fuseFirst = nil
		first.pair.settle()
	}
}

func (p *fusedPair) index(c *command) int {
	if c == p.halves[0] {
		return 0
	}
	return 1
}

// arrived moves the data out of its buffer, which the other half may be waiting for.
func (p *fusedPair) arrived(c *command) {
	p.data[p.index(c)] = bytes.Clone(c.data.Bytes)
	c.buffer.Release()
	p.settle()
}

func (p *fusedPair) fail(c *command, status nvme.Status) {
	p.statuses[p.index(c)] = status
	c.buffer.Release()
	p.settle()
}

func (p *fusedPair) settle() {
	if p.pending--; p.pending > 0 {
		return
	}
	compare, write := p.halves[0], p.halves[1]
	switch {
	case write == nil:
		compare.complete(nvme.FusedMissing, 0, rdma.Local{})
	case p.statuses != [2]nvme.Status{}:
		p.answer()
	case compare.aborted || write.aborted:
		p.Finished(target.ErrAborted)
	default:
		write.submit(target.Op{
			Kind: target.CompareAndWrite, Offset: write.op.Offset, Length: write.op.Length, FUA: write.op.FUA,
			Expected: p.data[0], Data: rdma.Local{Bytes: p.data[1]}, Done: p,
		})
	}
}

// Finished implements engine.Completer.
func (p *fusedPair) Finished(err error) {
	if status := statuses.Of(err, target.CompareAndWrite); status == nvme.WriteFault || status == nvme.CapacityExceeded {
		p.statuses[1] = status
	} else {
		p.statuses[0] = status
	}
	p.answer()
}

func (p *fusedPair) answer() {
	failed := p.statuses != [2]nvme.Status{}
	for i, c := range p.halves {
		status := p.statuses[i]
		if failed && status == nvme.Success {
			status = nvme.FusedFailed
		}
		c.complete(status, 0, rdma.Local{})
	}
}
