package scsitarget

import (
	"bytes"
	"slices"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
	"github.com/millrace-storage/millrace/volume"
)

// Limits that keep one command short enough to finish within a host's timeout.
const (
	maxWriteSame   = 1 << 15   // blocks
	maxUnmap       = 512 << 20 // bytes
	maxUnmapRanges = 256
	maxLBAStatus   = 64
)

func (t *Task) prepareWriteSame() scsi.Result {
	const noData, unsupported = 0x01, 0x16 // NDOB; ANCHOR, PBDATA and LBDATA
	first, count := t.CDB.Blocks()
	switch result := t.locate(target.Zero, first, count, maxWriteSame<<t.disk.BlockShift); {
	case count == 0: // which elsewhere means "to the end"
		return scsi.InvalidField
	case result != scsi.Good:
		return result
	case t.CDB[1]&unsupported != 0 || t.CDB[1]&noData != 0 && t.CDB.Size() != 16:
		return scsi.InvalidField
	case t.CDB[1]&noData != 0:
		return t.needExactly(0)
	}
	return t.needExactly(int64(t.disk.BlockSize))
}

// writeSame unmaps only for a pattern of zeros, since the range must read back as the pattern either way.
func (t *Task) writeSame() {
	op := target.Op{Kind: target.Zero, Offset: t.op.Offset, Length: t.op.Length, Deallocate: t.CDB[1]&scsi.FlagUnmap != 0}
	if len(bytes.TrimLeft(t.Data.Bytes, "\x00")) > 0 {
		pattern := bytes.Clone(t.Data.Bytes)
		op.Kind, op.Func = target.Modify, func(v volume.Volume) error { return volume.Fill(v, t.op.Offset, t.op.Length, pattern) }
	}
	t.submit(op)
}

// parseUnmap checks all ranges of an UNMAP parameter list.
func parseUnmap(disk *target.Disk, list []byte) (extents []target.Extent, result scsi.Result) {
	const headerSize, rangeSize = 8, 16
	if len(list) == 0 {
		return nil, scsi.Good
	} else if len(list) < headerSize {
		return nil, scsi.ParameterListLength
	}
	size := min(int(be.Uint16(list[2:])), len(list)-headerSize) / rangeSize * rangeSize // a cut range is ignored
	total := int64(0)
	for r := range slices.Chunk(list[headerSize:][:size], rangeSize) {
		offset, length, err := disk.Span(be.Uint64(r), uint64(be.Uint32(r[8:])))
		if err != nil {
			return nil, scsi.OutOfRange
		}
		extents, total = append(extents, target.Extent{Offset: offset, Length: length}), total+length
	}
	if len(extents) > maxUnmapRanges || total > maxUnmap {
		return nil, scsi.InvalidParameter
	}
	return extents, scsi.Good
}

func (t *Task) unmap() {
	const anchor = 0x01
	extents, result := parseUnmap(t.disk, t.Data.Bytes)
	if t.disk.ReadOnly {
		result = scsi.WriteProtected
	} else if t.CDB[1]&anchor != 0 {
		result = scsi.InvalidField
	}
	if result != scsi.Good {
		t.finish(result)
		return
	}
	t.queue.lane.DiscardAll(t.disk, &t.op, extents, (*opDone)(t))
}

func (t *Task) lbaStatus() {
	first, allocation := t.CDB.Blocks()
	offset, length, result := span(t.disk, first, 1)
	if result != scsi.Good {
		t.finish(result)
		return
	}
	var page []byte
	describe := func(v volume.Volume) (err error) {
		page, err = describeExtents(t.disk, v, first, min(max(int(allocation)-8, 16)/16, maxLBAStatus))
		return err
	}
	done := engine.CompleterFunc(func(err error) {
		if err != nil {
			t.finish(results.Of(err, target.Inspect))
		} else {
			t.reply(page, uint32(allocation))
		}
	})
	t.submit(target.Op{Kind: target.Inspect, Offset: offset, Length: length, Func: describe, Done: done})
}

// describeExtents returns a GET LBA STATUS page. A block that is only partly a hole is mapped.
func describeExtents(disk *target.Disk, v volume.Volume, block uint64, most int) (page []byte, err error) {
	page = make([]byte, 8)
	for end := disk.Blocks(); block < end && most > 0; most-- {
		count, deallocated := end-block, uint8(0)
		if reporter, ok := v.(volume.ExtentReporter); ok && disk.CanDiscard {
			length, hole, err := reporter.Extent(int64(block << disk.BlockShift))
			if err != nil {
				return nil, err
			}
			whole := uint64(length) >> disk.BlockShift
			if count = min(count, max(whole, 1)); hole && whole > 0 {
				deallocated = 1
			}
		}
		count = min(count, 1<<31)
		page = append(be.AppendUint32(be.AppendUint64(page, block), uint32(count)), deallocated, 0, 0, 0)
		block += count
	}
	be.PutUint32(page, uint32(len(page)-4))
	return page, nil
}
