package scsitarget

import (
	"io"
	"math/bits"

	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
	"github.com/millrace-storage/millrace/volume"
)

const protectionBits = 0xe0 // no disk has protection information

// maxCompareAndWrite bounds each half of a COMPARE AND WRITE, in bytes.
func maxCompareAndWrite(d *target.Disk) int {
	if d.Shared != nil {
		return d.BlockSize
	}
	return 64 << 10
}

// span turns blocks into bytes. Even an empty range must start at a block.
func span(disk *target.Disk, first, count uint64) (offset, length int64, result scsi.Result) {
	offset, length, err := disk.Span(first, count)
	if err != nil || offset == disk.Size() {
		return 0, 0, scsi.OutOfRange
	}
	return offset, length, scsi.Good
}

func (t *Task) checkRange() scsi.Result {
	first, count := t.CDB.Blocks()
	_, _, result := span(t.disk, first, count)
	return result
}

// locate sets t.op's kind and range, which has at most limit bytes.
func (t *Task) locate(kind target.Kind, first, count uint64, limit int64) (result scsi.Result) {
	op, flags := &t.op, t.CDB[1]
	if t.CDB.Size() == 6 {
		flags = 0
	}
	op.Kind, op.FUA = kind, flags&scsi.FlagFUA != 0
	op.Offset, op.Length, result = span(t.disk, first, count)
	switch {
	case flags&protectionBits != 0:
		return scsi.InvalidField
	case kind >= target.Write && t.disk.ReadOnly:
		return scsi.WriteProtected
	case result == scsi.Good && op.Length > limit:
		return scsi.InvalidField
	}
	return result
}

func (t *Task) locateTransfer(kind target.Kind) scsi.Result {
	first, count := t.CDB.Blocks()
	return t.locate(kind, first, count, MaxTransfer)
}

// prepareRead reads only the blocks of which the host has room for a part.
func (t *Task) prepareRead() scsi.Result {
	result := t.locateTransfer(target.Read)
	if t.wanted = t.op.Length; t.room() < t.wanted {
		partial := int64(t.disk.BlockSize - 1)
		t.op.Length = (t.room() + partial) &^ partial
	}
	t.size = int(t.op.Length)
	return result
}

// prepareWrite writes only the blocks that the host has data for, and the residual tells it so (RFC 7143
// section 11.4.5.1). Part of a block, or a buffer for the wrong direction, is an error.
func (t *Task) prepareWrite() scsi.Result {
	result := t.locateTransfer(target.Write)
	t.wanted = t.op.Length
	t.op.Length = min(t.wanted, t.room())
	if result == scsi.Good && (t.op.Length&int64(t.disk.BlockSize-1) != 0 || t.wanted > 0 && t.Expected > 0 && !t.Outbound) {
		return scsi.InvalidCommandUnit
	}
	t.size = int(t.op.Length)
	return result
}

func (t *Task) prepareVerify() scsi.Result {
	byteCheck := t.CDB[1] >> 1 & 3
	switch result := t.locateTransfer(target.Compare); {
	case result != scsi.Good:
		return result
	case byteCheck == 1:
		return t.need(t.op.Length)
	case byteCheck != 0:
		return scsi.InvalidField
	}
	t.op.Kind, t.op.Func = target.Inspect, func(v volume.Volume) error {
		_, err := t.readStored(v)
		return err
	}
	return scsi.Good
}

// readStored returns what t.op's range holds. It runs on a worker.
func (t *Task) readStored(v volume.Volume) ([]byte, error) {
	stored := make([]byte, t.op.Length)
	_, err := io.ReadFull(io.NewSectionReader(v, t.op.Offset, t.op.Length), stored)
	return stored, err
}

func (t *Task) writeAndVerify() {
	op := &t.op
	op.Kind, op.FUA, op.Func = target.Modify, true, func(v volume.Volume) error {
		if _, err := v.WriteAt(op.Data.Bytes, op.Offset); err != nil {
			return err
		}
		stored, err := t.readStored(v)
		for op.Mismatch = 0; err == nil && op.Mismatch < len(stored); op.Mismatch++ {
			if stored[op.Mismatch] != op.Data.Bytes[op.Mismatch] {
				return target.ErrMiscompare
			}
		}
		return err
	}
	t.submitPrepared()
}

func (t *Task) orWrite() {
	op := &t.op
	op.Kind, op.Func = target.Modify, func(v volume.Volume) error {
		stored, err := t.readStored(v)
		if err != nil {
			return err
		}
		for i, b := range op.Data.Bytes {
			stored[i] |= b
		}
		_, err = v.WriteAt(stored, op.Offset)
		return err
	}
	t.submitPrepared()
}

func (t *Task) prepareCompareAndWrite() scsi.Result {
	first, count := t.CDB.Blocks()
	result := t.locate(target.CompareAndWrite, first, count, int64(maxCompareAndWrite(t.disk)))
	if result != scsi.Good {
		return result
	}
	return t.needExactly(2 * t.op.Length)
}

// needExactly is for data whose meaning depends on its length.
func (t *Task) needExactly(length int64) scsi.Result {
	if t.room() != length {
		return scsi.InvalidField
	}
	return t.need(length)
}

func (t *Task) compareAndWrite() {
	if t.buffer.Bytes == nil && t.size > 0 {
		t.keepImmediate()
		t.Data.Bytes = t.immediate
	}
	half := int(t.op.Length)
	t.op.Expected, t.Data = t.Data.Bytes[:half], t.Data.Slice(half, 2*half)
	t.submitPrepared()
}

func (t *Task) flush() { t.submit(target.Op{Kind: target.Flush}) }

// startStop never stops the disk, which other hosts may be using, but flushes it when asked to.
func (t *Task) startStop() {
	const start, eject, noFlush, powerCondition = 0x01, 0x02, 0x04, 0xf0
	switch asked := t.CDB[4]; {
	case asked&powerCondition == 0 && asked&eject != 0:
		t.finish(scsi.InvalidField)
	case asked&noFlush != 0 || asked&(powerCondition|start) == start:
		t.succeed()
	default:
		t.flush()
	}
}

func (t *Task) readCapacity10() {
	page := be.AppendUint32(nil, uint32(min(t.disk.Blocks()-1, 1<<32-1)))
	t.reply(be.AppendUint32(page, uint32(t.disk.BlockSize)), 8)
}

func (t *Task) readCapacity16() {
	d, page := t.disk, make([]byte, 32)
	be.PutUint64(page, d.Blocks()-1)
	be.PutUint32(page[8:], uint32(d.BlockSize))
	page[13] = uint8(bits.Len(uint(d.PhysicalBlockSize/d.BlockSize)) - 1)
	if d.CanDiscard {
		if page[14] = scsi.CapacityThin; d.DiscardZeroes {
			page[14] |= scsi.CapacityReadsZeros
		}
	}
	t.reply(page, t.CDB.Length())
}

// readDefects reports empty lists, in the format asked for.
func (t *Task) readDefects() {
	if t.CDB.Size() == 10 {
		t.reply([]byte{1: t.CDB[2] & 0x1f, 3: 0}, t.CDB.Length())
	} else {
		t.reply([]byte{1: t.CDB[1] & 0x1f, 7: 0}, t.CDB.Length())
	}
}
