package scsitarget

import (
	"encoding/hex"
	"fmt"
	"slices"

	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// Hosts name disks by these, so they never change.
const (
	vendor  = "MILLRACE"
	product = "Millrace disk"
)

func serialOf(d *target.Disk) string { return hex.EncodeToString(d.ID[:]) }

// naaOf returns a disk's 16-byte NAA name, the only kind that all hosts match in EXTENDED COPY. Its
// company identifier has the "locally administered" bit, and so is nobody's.
func naaOf(d *target.Disk) []byte {
	return append([]byte{0x60, 0x24, 0xd5, 0x20 | d.ID[3]&0xf}, d.ID[4:]...)
}

func (t *Task) inquiry() {
	vital, code, allocation := t.CDB[1]&1 != 0, t.CDB[2], uint32(be.Uint16(t.CDB[3:]))
	var page []byte
	switch {
	case t.CDB[1]&2 != 0 || !vital && code != 0:
	case !vital:
		page = standardInquiry(t.disk != nil)
	case t.disk == nil:
		t.finish(scsi.NoSuchLUN)
		return
	default:
		if body := vitalPage(t.disk, code); body != nil {
			page = append(be.AppendUint16([]byte{0, code}, uint16(len(body))), body...)
		}
	}
	if page == nil {
		t.finish(scsi.InvalidField)
		return
	}
	t.reply(page, allocation)
}

func standardInquiry(present bool) []byte {
	const spc4, hierarchicalLUNs, thirdPartyCopy, multiPort, queueing = 6, 0x10, 0x08, 0x10, 0x02
	page := make([]byte, 74)
	copy(page, []byte{0, 0, spc4, hierarchicalLUNs | 2, uint8(len(page) - 5), thirdPartyCopy, multiPort, queueing})
	if !present {
		page[0] = 0x7f
	}
	copy(page[8:], fmt.Sprintf("%-8s%-16s%-4s", vendor, product, "1"))
	copy(page[58:], []byte{0x00, 0xa0, 0x04, 0x60, 0x04, 0xc0}) // SAM-5, SPC-4, SBC-3
	return page
}

// vitalPage returns a page without its header, or nil.
func vitalPage(d *target.Disk, code uint8) []byte {
	switch code {
	case scsi.PageSupported:
		return []byte{
			scsi.PageSupported, scsi.PageSerial, scsi.PageIdentifiers, scsi.PageExtended,
			scsi.PageBlockLimits, scsi.PageCharacteristics, scsi.PageProvisioning,
		}
	case scsi.PageSerial:
		return []byte(serialOf(d))
	case scsi.PageIdentifiers:
		text := vendor + serialOf(d)
		return slices.Concat([]byte{1, 3, 0, 16}, naaOf(d), []byte{2, 1, 0, uint8(len(text))}, []byte(text))
	case scsi.PageExtended:
		return []byte{1: 0x07, 2: 0x01, 59: 0} // three task attributes, and a volatile cache
	case scsi.PageBlockLimits:
		return blockLimits(d)[4:]
	case scsi.PageCharacteristics:
		return []byte{1: 1, 59: 0} // it does not rotate
	case scsi.PageProvisioning:
		const thin = 2
		if !d.CanDiscard {
			return make([]byte, 4)
		}
		flags := uint8(scsi.ProvisioningUnmap | scsi.ProvisioningWriteSame16 | scsi.ProvisioningWriteSame10)
		if d.DiscardZeroes {
			flags |= scsi.ProvisioningReadsZeros
		}
		return []byte{0, flags, thin, 0}
	}
	return nil
}

func blockLimits(d *target.Disk) []byte {
	page := make([]byte, 64)
	blocks := func(bytes int) uint32 { return uint32(bytes >> d.BlockShift) }
	page[4] = 1 // WRITE SAME needs a length
	page[5] = uint8(blocks(maxCompareAndWrite(d)))
	be.PutUint16(page[6:], uint16(blocks(d.PhysicalBlockSize)))
	be.PutUint32(page[8:], blocks(MaxTransfer))
	be.PutUint32(page[12:], blocks(min(d.OptimalIOSize, MaxTransfer)))
	if d.CanDiscard {
		be.PutUint32(page[20:], blocks(maxUnmap))
		be.PutUint32(page[24:], maxUnmapRanges)
		be.PutUint32(page[28:], blocks(d.PhysicalBlockSize))
	}
	be.PutUint64(page[36:], maxWriteSame)
	return page
}

func (t *Task) reportLUNs() {
	const wellKnownOnly, all = 1, 2
	if t.CDB[2] > all {
		t.finish(scsi.InvalidField)
		return
	}
	n, page := t.queue.nexus, make([]byte, 8)
	for lun, disk := range n.disks() {
		n.attentions[lun].And(^attentionBit(scsi.LUNsChanged))
		if disk != nil && t.CDB[2] != wellKnownOnly {
			page = be.AppendUint64(page, uint64(scsi.LUNOf(lun)))
		}
	}
	be.PutUint32(page, uint32(len(page)-8))
	t.reply(page, t.CDB.Length())
}

func (t *Task) requestSense() {
	sense := scsi.NoSuchLUN
	if t.disk != nil {
		sense = t.queue.nexus.takeAttention(t.LUN)
	}
	page := sense.AppendSense(nil, 0)
	if t.CDB[1]&1 != 0 { // the descriptor format
		page = []byte{0x72, page[2], page[12], page[13], 7: 0}
	}
	t.reply(page, t.CDB.Length())
}
