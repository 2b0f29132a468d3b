package scsitarget

import (
	"bytes"
	"slices"

	"github.com/millrace-storage/millrace/internal/scsi"
)

// modePages holds the mode pages, none of which can be changed.
var modePages = [][]byte{
	{0x01, 0x0a, 11: 0},       // error recovery
	{0x08, 0x12, 0x04, 19: 0}, // caching: the write cache is on
	// Control: a task set per host, no log, free reordering, and a busy timeout without limit.
	{0x0a, 0x0a, 0x22, 0x10, 8: 0xff, 9: 0xff, 11: 0},
	{0x1c, 0x0a, 0x08, 11: 0}, // informational exceptions: off
}

func (t *Task) modeSense() {
	const allPages, allSubpages, changeable, saved, noDescriptor, longDescriptor = 0x3f, 0xff, 1, 3, 0x08, 0x10
	control, code, subpage := t.CDB[2]>>6, t.CDB[2]&0x3f, t.CDB[3]
	var pages []byte
	for _, page := range modePages {
		if (code == allPages || code == page[0]) && (subpage == 0 || subpage == allSubpages) {
			if pages = append(pages, page...); control == changeable {
				clear(pages[len(pages)-len(page)+2:])
			}
		}
	}
	switch {
	case control == saved:
		t.finish(scsi.CannotSave)
		return
	case pages == nil:
		t.finish(scsi.InvalidField)
		return
	}

	var descriptor []byte
	var long uint8
	switch d := t.disk; {
	case t.CDB[1]&noDescriptor != 0:
	case t.CDB[1]&longDescriptor != 0 && t.CDB.Size() == 10:
		descriptor, long = be.AppendUint64(be.AppendUint64(nil, d.Blocks()), uint64(d.BlockSize)), 1
	default:
		descriptor = be.AppendUint32(be.AppendUint32(nil, uint32(min(d.Blocks(), 1<<32-1))), uint32(d.BlockSize))
	}
	flags := uint8(scsi.ModeFUA)
	if t.disk.ReadOnly {
		flags |= scsi.ModeWriteProtected
	}
	size := uint8(len(descriptor) + len(pages))
	header := []byte{size + 3, 0, flags, uint8(len(descriptor))}
	if t.CDB.Size() == 10 {
		header = []byte{0, size + 6, 0, flags, long, 0, 0, uint8(len(descriptor))}
	}
	t.reply(slices.Concat(header, descriptor, pages), t.CDB.Length())
}

func (t *Task) modeSelect() {
	const save = 0x01
	if t.CDB[1]&save != 0 {
		t.finish(scsi.InvalidField)
	} else {
		t.finish(checkModeList(t.Data.Bytes, t.CDB.Size() == 10, t.disk.BlockSize))
	}
}

// checkModeList accepts a parameter list that changes nothing.
func checkModeList(list []byte, tenByte bool, blockSize int) scsi.Result {
	var header, descriptors int
	switch {
	case len(list) == 0:
		return scsi.Good
	case tenByte && len(list) >= 8:
		header, descriptors = 8, int(be.Uint16(list[6:]))
	case !tenByte && len(list) >= 4:
		header, descriptors = 4, int(list[3])
	}
	if header == 0 || header+descriptors > len(list) {
		return scsi.ParameterListLength
	}
	if descriptors != 0 && (descriptors != 8 && descriptors != 16 || int(be.Uint32(list[header+descriptors-4:])) != blockSize) {
		return scsi.InvalidParameter
	}
	for rest := list[header+descriptors:]; len(rest) > 0; rest = rest[2+int(rest[1]):] {
		if len(rest) < 2 || len(rest) < 2+int(rest[1]) {
			return scsi.ParameterListLength
		}
		if !slices.ContainsFunc(modePages, func(page []byte) bool { return bytes.HasPrefix(rest, page) }) {
			return scsi.InvalidParameter
		}
	}
	return scsi.Good
}
