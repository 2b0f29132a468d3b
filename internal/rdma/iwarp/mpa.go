package iwarp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
)

// RequestKey opens every iWARP connection, which tells it from other traffic on the same port.
const RequestKey = "MPA ID Req Frame"

const replyKey = "MPA ID Rep Frame"

// MPA frame fields: RFC 5044 section 7.1, and RFC 6581 section 9 for the enhanced block.
const (
	mpaHeaderSize  = 20
	mpaMaxData     = 512
	flagMarkers    = 0x8000
	flagCRC        = 0x4000
	flagReject     = 0x2000
	flagEnhanced   = 0x1000
	depthMask      = 0x3fff
	irdPeerToPeer  = 0x8000
	ordWriteSignal = 0x8000
	ordReadSignal  = 0x4000
)

// mpaFrame is a connection request or reply.
type mpaFrame struct {
	flags       uint16 // with the revision in the low byte
	ird, ord    uint16 // with their control bits; present if enhanced
	privateData []byte
}

func (f *mpaFrame) enhanced() bool { return f.flags&flagEnhanced != 0 && f.flags&0xff >= 2 }

func (f *mpaFrame) encode(key string) []byte {
	var data []byte
	if f.enhanced() {
		data = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(data, f.ird), f.ord)
	}
	data = append(data, f.privateData...)
	frame := binary.BigEndian.AppendUint16([]byte(key), f.flags)
	return append(binary.BigEndian.AppendUint16(frame, uint16(len(data))), data...)
}

// readMPA reads exactly one frame: the peer's first FPDU may be right behind it.
func readMPA(r io.Reader, key string) (mpaFrame, error) {
	var header [mpaHeaderSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return mpaFrame{}, fmt.Errorf("no iWARP handshake: %w", err)
	}
	if string(header[:len(key)]) != key {
		return mpaFrame{}, errors.New("the peer does not speak iWARP on this port")
	}
	f := mpaFrame{flags: binary.BigEndian.Uint16(header[16:])}
	length := binary.BigEndian.Uint16(header[18:])
	if revision := f.flags & 0xff; revision > 2 || length > mpaMaxData {
		return f, fmt.Errorf("unsupported MPA frame: revision %d with %d bytes of private data", revision, length)
	}
	f.privateData = make([]byte, length)
	if _, err := io.ReadFull(r, f.privateData); err != nil {
		return f, fmt.Errorf("short iWARP handshake: %w", err)
	}
	if f.enhanced() {
		if length < 4 {
			return f, errors.New("an enhanced MPA frame lacks its READ depths")
		}
		f.ird, f.ord = binary.BigEndian.Uint16(f.privateData), binary.BigEndian.Uint16(f.privateData[2:])
		f.privateData = f.privateData[4:]
	}
	return f, nil
}

// advertisedDepth rounds down to a power of two, since Linux's siw rounds what it is told up to one.
func advertisedDepth(depth int) int {
	if depth <= 0 {
		return 0
	}
	return 1 << (bits.Len(uint(min(depth, maxReads))) - 1)
}
