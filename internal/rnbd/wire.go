// Package rnbd is both ends of RNBD, Linux's RDMA network block device, on RTRS.
package rnbd

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
)

var le = binary.LittleEndian

const (
	protocolVersion = 2
	sectorShift     = 9
	maxName         = 254
	// maxRange keeps one discard or zeroing short enough to finish within a timeout.
	maxRange = 1 << 30
)

// The types of messages.
const (
	typeSessionInfo = iota
	typeSessionInfoReply
	typeOpen
	typeOpenReply
	typeIO
	typeClose
)

// The sizes of messages, with the padding that C gives them.
const (
	headerSize      = 4
	sessionInfoSize = 36
	openSize        = 264
	openReplySize   = 56
	ioSize          = 32
	minIOSize       = 24 // version 1 has no priority
	closeSize       = 8
)

// The operations and flags of an I/O message.
const (
	opRead        = 0
	opWrite       = 1
	opFlush       = 2
	opDiscard     = 3
	opWriteZeroes = 5
	opMask        = 0xFF
	flagFUA       = 0x200
)

// accessMode says how many writers a device may have.
type accessMode uint8

const (
	readOnly  accessMode = iota
	readWrite            // only if there is no other writer
	migration            // if there is at most one other
)

var modeNames = []string{"ro", "rw", "migration"}

func parseAccessMode(name string) (accessMode, error) {
	i := slices.Index(modeNames, name)
	if i < 0 {
		return 0, fmt.Errorf("access_mode is ro, rw or migration, not %q", name)
	}
	return accessMode(i), nil
}

// idMark, in the reserved bytes of an open message, asks for the volume's identifier, and precedes that in
// the reserved bytes of the reply. RNBD has none, and without one a client that reconnects could carry on
// with another volume. Linux neither sends the mark nor is sent it.
const idMark = "MR"

func newMessage(kind uint16, size int) []byte {
	p := make([]byte, size)
	le.PutUint16(p, kind)
	return p
}

func encodeSessionInfo(kind uint16, version uint8) []byte {
	p := newMessage(kind, sessionInfoSize)
	p[headerSize] = version
	return p
}

func encodeClose(device uint32) []byte {
	return le.AppendUint32(newMessage(typeClose, headerSize), device)
}

type openRequest struct {
	mode    accessMode
	name    string
	wantsID bool
}

func (r openRequest) encode() []byte {
	p := newMessage(typeOpen, openSize)
	p[4] = byte(r.mode)
	copy(p[6:6+maxName], r.name)
	if r.wantsID {
		copy(p[261:], idMark)
	}
	return p
}

func decodeOpenRequest(p []byte) (r openRequest, ok bool) {
	if len(p) < openSize {
		return r, false
	}
	name, _, ended := bytes.Cut(p[6:261], []byte{0})
	r = openRequest{accessMode(p[4]), string(name), string(p[261:263]) == idMark}
	return r, ended && r.mode <= migration
}

// openReply is laid out as on the wire. Sizes are in bytes where their names do not say sectors.
type openReply struct {
	Type                                 uint16
	_                                    uint16
	Device                               uint32
	Sectors                              uint64
	MaxSectors                           uint32
	MaxZeroesSectors, MaxDiscardSectors  uint32
	DiscardGranularity, DiscardAlignment uint32
	PhysicalBlockSize, BlockSize         uint16
	MaxSegments, SecureDiscard           uint16
	_                                    uint8
	CachePolicy                          uint8
	Mark                                 [2]byte
	ID                                   [8]byte
}

const cacheFUA, cacheWriteBack = 1, 2

func (r *openReply) encode() []byte {
	p, _ := binary.Append(nil, le, r) // fails only without a fixed size
	return p
}

func decodeOpenReply(p []byte) (r openReply, ok bool) {
	_, err := binary.Decode(p, le, &r)
	return r, err == nil && r.Type == typeOpenReply && r.BlockSize >= 1<<sectorShift && r.Sectors>>(63-sectorShift) == 0
}

type ioRequest struct {
	device    uint32
	sector    uint64
	operation uint32 // and flags
	size      uint32
}

func (r ioRequest) encode(p *[ioSize]byte) {
	le.PutUint32(p[0:], typeIO)
	le.PutUint32(p[4:], r.device)
	le.PutUint64(p[8:], r.sector)
	le.PutUint32(p[16:], r.operation)
	le.PutUint32(p[20:], r.size)
}

func decodeIORequest(p []byte) (r ioRequest, ok bool) {
	if len(p) < minIOSize {
		return r, false
	}
	return ioRequest{le.Uint32(p[4:]), le.Uint64(p[8:]), le.Uint32(p[16:]), le.Uint32(p[20:])}, true
}
