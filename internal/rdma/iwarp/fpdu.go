package iwarp

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"hash/crc32"
)

// An FPDU is a 2-byte length, a DDP header (RFC 5041 section 4) with the RDMAP control byte (RFC 5040
// section 4), a payload, padding to 4 bytes, and a CRC field. The sizes here include the length.
const (
	taggedHeaderSize   = 16
	untaggedHeaderSize = 20
	crcSize            = 4
	// maxPayload keeps an FPDU within its 16-bit length, and its payload a whole number of pages.
	maxPayload = 60 << 10

	ddpTagged    = 0x80
	ddpLast      = 0x40
	ddpVersion   = 0x01
	rdmapVersion = 0x40

	readRequestSize = 28
	immediateSize   = 8
)

type opcode uint8

const (
	opWrite              opcode = 0
	opReadRequest        opcode = 1
	opReadResponse       opcode = 2
	opSend               opcode = 3
	opSendInvalidate     opcode = 4
	opSendSolicited      opcode = 5
	opTerminate          opcode = 7
	opImmediate          opcode = 8 // RFC 7306 section 6
	opImmediateSolicited opcode = 9
)

// The untagged queues.
const (
	queueSend = iota
	queueRead
	queueTerminate
	queueCount
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// segment is the header of one FPDU.
type segment struct {
	op           opcode
	tagged, last bool
	payload      int
	stag         uint32 // tagged, or the one that a SEND invalidates
	offset       uint64 // in the tagged buffer, or in the untagged message
	queue, msn   uint32 // untagged
}

func (s *segment) headerSize() int {
	if s.tagged {
		return taggedHeaderSize
	}
	return untaggedHeaderSize
}

// trailerSize is the padding and the CRC field. Both headers are multiples of 4.
func (s *segment) trailerSize() int { return -s.payload&3 + crcSize }

func (s *segment) encode(p []byte) {
	binary.BigEndian.PutUint16(p, uint16(s.headerSize()-2+s.payload))
	control := byte(ddpVersion)
	if s.last {
		control |= ddpLast
	}
	p[3] = rdmapVersion | byte(s.op)
	if s.tagged {
		p[2] = control | ddpTagged
		binary.BigEndian.PutUint32(p[4:], s.stag)
		binary.BigEndian.PutUint64(p[8:], s.offset)
		return
	}
	p[2] = control
	binary.BigEndian.PutUint64(p[4:], uint64(s.stag)<<32|uint64(s.queue))
	binary.BigEndian.PutUint64(p[12:], uint64(s.msn)<<32|s.offset)
}

// decode reads a header from p. The shortest FPDU has untaggedHeaderSize bytes, and p must too.
func (s *segment) decode(p []byte) fault {
	_ = p[untaggedHeaderSize-1]
	s.tagged, s.last, s.op = p[2]&ddpTagged != 0, p[2]&ddpLast != 0, opcode(p[3]&0x0f)
	s.payload = int(binary.BigEndian.Uint16(p)) + 2 - s.headerSize()
	if s.tagged {
		s.stag, s.offset = binary.BigEndian.Uint32(p[4:]), binary.BigEndian.Uint64(p[8:])
	} else {
		s.queue, s.msn = binary.BigEndian.Uint32(p[8:]), binary.BigEndian.Uint32(p[12:])
		s.offset = uint64(binary.BigEndian.Uint32(p[16:]))
	}
	switch {
	case p[2]&0x03 != ddpVersion || p[3]&0xc0 != rdmapVersion:
		return faultVersion
	case s.payload < 0:
		return faultLength
	}
	return 0
}

// fault is the layer, error type and error code of a TERMINATE message (RFC 5040 section 4.8, RFC 5041
// section 7.2, RFC 5044 section 8).
type fault uint16

const (
	faultReadKey   fault = 0x0100
	faultReadRange fault = 0x0101
	faultAccess    fault = 0x0102
	faultVersion   fault = 0x0205
	faultOpcode    fault = 0x0206
	faultLength    fault = 0x0207
	faultKey       fault = 0x1100
	faultRange     fault = 0x1101
	faultQueue     fault = 0x1201
	faultNoBuffer  fault = 0x1202
	faultSequence  fault = 0x1203
	faultOffset    fault = 0x1204
	faultTooLong   fault = 0x1205
	faultCRC       fault = 0x2002
)

var faultText = map[fault]string{
	faultReadKey: "a READ with a wrong key", faultReadRange: "a READ out of bounds",
	faultAccess: "an access without the right", faultVersion: "an unknown version",
	faultOpcode: "an unsupported operation", faultLength: "a malformed frame",
	faultKey: "a WRITE with a wrong key", faultRange: "a WRITE out of bounds",
	faultQueue: "an unknown queue", faultNoBuffer: "a request for which there was no room",
	faultSequence: "a message out of sequence", faultOffset: "a segment out of sequence",
	faultTooLong: "a message too long for its buffer", faultCRC: "a CRC mismatch",
}

func (f fault) Error() string {
	swapped := f>>12<<8 | f>>8<<12 | f&0xff // Linux's siw sends the error type before the layer
	if text := cmp.Or(faultText[f], faultText[swapped]); text != "" {
		return "iWARP: " + text
	}
	return fmt.Sprintf("iWARP: error %#04x", uint16(f))
}
