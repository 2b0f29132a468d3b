package scsitarget

import (
	"bytes"
	"slices"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// EXTENDED COPY (LID1), from block device to block device (SPC-4 section 6.4).
const (
	maxCopyTargets  = 8
	maxCopySegments = 16
	maxCopyList     = 1024
	maxSegmentBytes = 64 << 20

	copyHeaderSize  = 16
	copyTargetSize  = 32
	copySegmentSize = 28
	targetByName    = 0xe4
	blockToBlock    = 0x02
)

// segment is what is left to copy of one segment descriptor.
type segment struct {
	source, destination *target.Disk
	from, to, length    int64
}

// copyStatus is kept for the host to fetch.
type copyStatus struct {
	failed   bool
	segments int
	bytes    int64
}

// reachable lists the disks of each target that this host, at this address, is logged in to. So a copy
// gives it nothing that it could not read and write itself.
func (q *Queue) reachable() []*target.Disk {
	own := &q.nexus.attachment.Caller
	disks := slices.Clone(q.nexus.disks())
	q.server.mu.Lock()
	defer q.server.mu.Unlock()
	for _, n := range q.server.sessions {
		a := n.attachment
		if !a.Ended() && a.Name == own.Name && a.Peer.Remote.Addr() == own.Peer.Remote.Addr() && a.Peer.User == own.Peer.User &&
			(a.Export().Secrets == target.Secrets{} || a.Export().Secrets == q.nexus.attachment.Export().Secrets) {
			disks = append(disks, n.disks()...)
		}
	}
	return slices.DeleteFunc(disks, func(d *target.Disk) bool { return d == nil })
}

// parseCopy checks a whole parameter list, so that a bad one copies nothing.
func parseCopy(list []byte, reachable []*target.Disk) (segments []segment, result scsi.Result) {
	if len(list) < copyHeaderSize {
		return nil, scsi.ParameterListLength
	}
	targetBytes, segmentBytes, inline := int64(be.Uint16(list[2:])), int64(be.Uint32(list[8:])), be.Uint32(list[12:])
	switch list = list[copyHeaderSize:]; {
	case targetBytes+segmentBytes > min(int64(len(list)), maxCopyList):
		return nil, scsi.ParameterListLength
	case inline != 0 || targetBytes%copyTargetSize != 0:
		return nil, scsi.InvalidParameter
	case targetBytes > maxCopyTargets*copyTargetSize:
		return nil, scsi.TooManyCopyTargets
	case segmentBytes > maxCopySegments*copySegmentSize:
		return nil, scsi.TooManySegments
	}
	var disks []*target.Disk // nil where there is no such disk
	for d := range slices.Chunk(list[:targetBytes], copyTargetSize) {
		if d[0] != targetByName {
			return nil, scsi.UnsupportedCopyTarget
		}
		var found *target.Disk
		for _, disk := range reachable {
			if d[5]&0x3f == 3 && d[7] == 16 && bytes.Equal(d[8:24], naaOf(disk)) {
				found = disk
			}
		}
		if size := int(be.Uint32(d[28:]) & 0xffffff); found != nil && size != 0 && size != found.BlockSize {
			return nil, scsi.InvalidParameter
		}
		disks = append(disks, found)
	}
	for d := range slices.Chunk(list[targetBytes:][:segmentBytes], copySegmentSize) {
		s, result := parseSegment(d, disks)
		if result != scsi.Good {
			return nil, result
		}
		segments = append(segments, s)
	}
	return segments, scsi.Good
}

func parseSegment(d []byte, disks []*target.Disk) (s segment, result scsi.Result) {
	const countsDestination = 0x02
	if d[0] != blockToBlock {
		return s, scsi.UnsupportedSegment
	} else if len(d) < copySegmentSize || be.Uint16(d[2:]) != copySegmentSize-4 {
		return s, scsi.InvalidParameter
	}
	source, destination := int(be.Uint16(d[4:])), int(be.Uint16(d[6:]))
	if max(source, destination) >= len(disks) || disks[source] == nil || disks[destination] == nil {
		return s, scsi.CopyTargetUnreachable
	}
	s.source, s.destination = disks[source], disks[destination]
	unit := s.source
	if d[1]&countsDestination != 0 {
		unit = s.destination
	}
	s.length = int64(be.Uint16(d[10:])) << unit.BlockShift
	if s.length > maxSegmentBytes || s.length%int64(max(s.source.BlockSize, s.destination.BlockSize)) != 0 {
		return s, scsi.InvalidParameter
	}
	var fromErr, toErr error
	s.from, _, fromErr = s.source.Span(be.Uint64(d[12:]), uint64(s.length)>>s.source.BlockShift)
	s.to, _, toErr = s.destination.Span(be.Uint64(d[20:]), uint64(s.length)>>s.destination.BlockShift)
	switch {
	case fromErr != nil || toErr != nil:
		return s, scsi.CopyAborted
	case s.destination.ReadOnly:
		return s, scsi.WriteProtected
	}
	return s, scsi.Good
}

// copier moves a copy's data through the task's buffer, one piece at a time.
type copier struct {
	*Task
	segments []segment
	status   copyStatus
	list     uint8
	recorded bool
}

func (t *Task) extendedCopy() {
	const listUsage, noListID = 0x18, 0x18
	list := t.Data.Bytes
	if len(list) == 0 {
		t.succeed()
		return
	}
	segments, result := parseCopy(list, t.queue.reachable())
	if result != scsi.Good {
		t.finish(result)
		return
	}
	c := &copier{Task: t, segments: segments, list: list[0], recorded: list[1]&listUsage != noListID}
	t.claim(MaxTransfer, c.next)
}

func (c *copier) next() {
	for len(c.segments) > 0 && c.segments[0].length == 0 {
		c.segments = c.segments[1:]
		c.status.segments++
	}
	if len(c.segments) == 0 {
		c.end(nil)
		return
	}
	s := &c.segments[0]
	size, from, to := min(s.length, MaxTransfer), s.from, s.to
	if s.length -= size; s.source == s.destination && to > from { // from the end, in case they overlap
		from, to = from+s.length, to+s.length
	} else {
		s.from, s.to = from+size, to+size
	}
	c.step(s.source, target.Read, from, size, func() {
		c.step(s.destination, target.Write, to, size, func() {
			c.status.bytes += size
			c.queue.endpoint.Hold()
			c.queue.endpoint.Vector.Post(c) // other work gets a turn, although memory never makes it wait
		})
	})
}

func (c *copier) Run() {
	endpoint := c.queue.endpoint
	c.next()
	endpoint.Unhold()
}

func (c *copier) step(disk *target.Disk, kind target.Kind, offset, length int64, then func()) {
	if c.aborted {
		c.end(target.ErrAborted)
		return
	}
	done := engine.CompleterFunc(func(err error) {
		if err != nil {
			c.end(err)
		} else {
			then()
		}
	})
	c.op = target.Op{Kind: kind, Offset: offset, Length: length, Data: c.buffer.Slice(0, int(length)), Done: done}
	c.queue.lane.Submit(disk, &c.op)
}

func (c *copier) end(err error) {
	if q := c.queue; c.recorded {
		c.status.failed = err != nil
		q.server.mu.Lock()
		q.nexus.copies[c.list] = c.status
		q.server.mu.Unlock()
	}
	result := results.Of(err, c.op.Kind)
	if result.Status() == scsi.CheckCondition.Status() && result != scsi.NoSpace {
		result = scsi.CopyAborted
	}
	c.finish(result)
}

func (t *Task) reportCopyStatus() {
	q := t.queue
	q.server.mu.Lock()
	status, known := q.nexus.copies[t.CDB[2]]
	delete(q.nexus.copies, t.CDB[2])
	q.server.mu.Unlock()
	if !known {
		t.finish(scsi.InvalidField)
		return
	}
	page := []byte{3: 8, 4: 1, 6: uint8(status.segments), 7: 0}
	if status.failed {
		page[4] = 2
	}
	t.reply(be.AppendUint32(page, uint32(status.bytes)), t.CDB.Length())
}

func (t *Task) reportCopyLimits() {
	page := []byte{4: 1, 36: 1, 37: uint8(t.disk.BlockShift), 43: 2, blockToBlock, targetByName}
	be.PutUint32(page, uint32(len(page)-4))
	be.PutUint16(page[8:], maxCopyTargets)
	be.PutUint16(page[10:], maxCopySegments)
	be.PutUint32(page[12:], maxCopyList)
	be.PutUint32(page[16:], uint32(min(maxSegmentBytes, 0xffff<<t.disk.BlockShift)))
	be.PutUint16(page[34:], 1)
	t.reply(page, t.CDB.Length())
}
