// Package nvmetcp frames the PDUs of the NVMe/TCP transport for both ends: lengths, padding and digests.
package nvmetcp

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
)

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// PDU types. Hosts send the even ones.
const (
	ICReq       = 0
	ICResp      = 1
	H2CTermReq  = 2
	C2HTermReq  = 3
	CapsuleCmd  = 4
	CapsuleResp = 5
	H2CData     = 6
	C2HData     = 7
	R2T         = 9
)

// Flags of the common header.
const (
	flagHeaderDigest = 1 << 0
	flagDataDigest   = 1 << 1
	FlagLast         = 1 << 2
	FlagSuccess      = 1 << 3
)

// Bits of Hello.Digests.
const (
	HeaderDigest = 1 << 0
	DataDigest   = 1 << 1
)

const (
	commonSize   = 8
	digestSize   = 4
	helloSize    = 128
	transferSize = 16
	maxTermSize  = 152
)

// headerSizes has the only valid HLEN of each type.
var headerSizes = [...]uint8{
	ICReq: helloSize, ICResp: helloSize, H2CTermReq: 24, C2HTermReq: 24, CapsuleCmd: 72, CapsuleResp: 24,
	H2CData: 24, C2HData: 24, R2T: 24,
}

// Fault is a fatal error status, which ends the connection.
type Fault uint16

// The faults.
const (
	FaultField       Fault = 1
	FaultSequence    Fault = 2
	FaultDigest      Fault = 3
	FaultRange       Fault = 4
	FaultLimit       Fault = 5
	FaultUnsupported Fault = 6
)

func (f Fault) Error() string {
	text := [...]string{"an unknown error", "an invalid header field", "a PDU out of sequence", "a header digest mismatch",
		"data out of range", "too much data", "an unsupported parameter"}
	if int(f) >= len(text) {
		f = 0
	}
	return "NVMe/TCP: " + text[f]
}

// Hello is an ICReq or ICResp.
type Hello struct {
	Alignment uint8 // of the data that its sender receives: zero-based, in dwords
	Digests   uint8
	Limit     uint32 // MAXR2T from a host, MAXH2CDATA from a controller
}

// Transfer is the header of a data PDU or an R2T.
type Transfer struct {
	Command, Tag   uint16
	Offset, Length uint32
}

// DecodeTransfer reads the part after the common header.
func DecodeTransfer(p []byte) Transfer {
	return Transfer{le.Uint16(p), le.Uint16(p[2:]), le.Uint32(p[4:]), le.Uint32(p[8:])}
}

// Handler is one end's reaction to PDUs. Slices are valid only during a call, and a fault is fatal.
type Handler interface {
	Greeted(Hello) Fault
	// Message is a capsule or an R2T: what follows the common header, and any data.
	Message(kind uint8, header, data []byte, intact bool) Fault
	// Destination returns where the t.Length bytes of a data PDU go. Arrived follows.
	Destination(t Transfer, flags uint8) ([]byte, Fault)
	Arrived(intact bool) Fault
}

// Wire is one end of a connection. It is the connection's stream.Receiver.
type Wire struct {
	Conn *engine.TCPConn
	// Digests is what the two ends agreed on.
	Digests uint8

	handler      Handler
	sends        uint8 // the low bit of this end's PDU types
	maxInCapsule int
	alignment    int
	greeted      bool
	placed       []byte // data whose digest comes next
	awaitsDigest bool
	transfer     [transferSize]byte
}

// Init prepares a host's end, or with maxInCapsule above zero a controller's.
func (w *Wire) Init(conn *engine.TCPConn, handler Handler, maxInCapsule int) {
	w.Conn, w.handler, w.maxInCapsule = conn, handler, maxInCapsule
	if maxInCapsule > 0 {
		w.sends = 1
	}
}

// Greet sends this end's ICReq or ICResp.
func (w *Wire) Greet(h Hello) {
	p := w.plain(ICReq|w.sends, helloSize)
	p[10], p[11] = h.Alignment, h.Digests
	le.PutUint32(p[12:], h.Limit)
}

// plain queues a PDU that never has digests, and returns it to be filled.
func (w *Wire) plain(kind, size uint8) []byte {
	p := w.Conn.Stream.Append(int(size))
	clear(p)
	p[0], p[2], p[4] = kind, size, size
	return p
}

// Send queues a PDU, given what follows its common header. See engine.TCPConn.Queue for data.
func (w *Wire) Send(kind, flags uint8, header []byte, data rdma.Local) {
	headerSize := commonSize + len(header)
	size := headerSize
	if w.Digests&HeaderDigest != 0 {
		flags, size = flags|flagHeaderDigest, size+digestSize
	}
	total, dataOffset, unpadded := size, 0, size
	if len(data.Bytes) > 0 {
		if w.alignment > 4 {
			size += (w.alignment - size%w.alignment) % w.alignment
		}
		dataOffset, total = size, size+len(data.Bytes)
		if w.Digests&DataDigest != 0 {
			flags, total = flags|flagDataDigest, total+digestSize
		}
	}
	p := w.Conn.Stream.Append(size)
	le.PutUint64(p, uint64(kind)|uint64(flags)<<8|uint64(headerSize)<<16|uint64(dataOffset)<<24|uint64(total)<<32)
	copy(p[commonSize:], header)
	if flags&flagHeaderDigest != 0 {
		le.PutUint32(p[headerSize:], crc32.Checksum(p[:headerSize], castagnoli))
	}
	if size > unpadded {
		clear(p[unpadded:])
	}
	if dataOffset == 0 {
		return
	}
	w.Conn.Queue(data)
	if flags&flagDataDigest != 0 {
		sum := crc32.Checksum(data.Bytes, castagnoli)
		le.PutUint32(w.Conn.Stream.Append(digestSize), sum)
	}
}

// SendTransfer queues a data PDU or an R2T.
func (w *Wire) SendTransfer(kind, flags uint8, t Transfer, data rdma.Local) {
	le.PutUint64(w.transfer[:], uint64(t.Command)|uint64(t.Tag)<<16|uint64(t.Offset)<<32)
	le.PutUint32(w.transfer[8:], t.Length)
	w.Send(kind, flags, w.transfer[:], data)
}

// Receive implements stream.Receiver.
func (w *Wire) Receive(p []byte) int {
	used, fault := w.receive(p)
	w.check(fault)
	return used
}

// Placed implements stream.Receiver.
func (w *Wire) Placed() {
	if w.awaitsDigest = w.Digests&DataDigest != 0; !w.awaitsDigest {
		w.placed = nil
		w.check(w.handler.Arrived(true))
	}
}

func (w *Wire) check(fault Fault) {
	if fault != 0 {
		le.PutUint16(w.plain(H2CTermReq|w.sends, headerSizes[H2CTermReq])[commonSize:], uint16(fault))
		w.Conn.Close(fault)
	}
}

func (w *Wire) receive(p []byte) (int, Fault) {
	if w.awaitsDigest {
		if len(p) < digestSize {
			return 0, 0
		}
		intact := matches(w.placed, p)
		w.awaitsDigest, w.placed = false, nil
		return digestSize, w.handler.Arrived(intact)
	}
	if len(p) < commonSize {
		return 0, 0
	}
	kind, flags, headerSize, dataOffset, total := p[0], p[1], int(p[2]), int(p[3]), int(le.Uint32(p[4:]))
	if int(kind) >= len(headerSizes) || kind&1 == w.sends || headerSize != int(headerSizes[kind]) || headerSize == 0 || total < headerSize {
		return 0, FaultField
	}
	if kind <= C2HTermReq {
		return w.receivePlain(p, kind, headerSize, total)
	}
	if !w.greeted {
		return 0, FaultSequence
	}
	end := headerSize + digestSize*int(w.Digests&HeaderDigest)
	if len(p) < end {
		return 0, 0
	}
	if end > headerSize && !matches(p[:headerSize], p[headerSize:]) {
		return 0, FaultDigest
	}
	header, isData := p[commonSize:headerSize], kind == H2CData || kind == C2HData
	if flags&flagHeaderDigest != w.Digests&HeaderDigest {
		return 0, FaultField
	}
	if total == end && !isData {
		return end, w.handler.Message(kind, header, nil, true)
	}
	dataEnd := total - digestSize*int(w.Digests>>1)
	switch {
	case flags&flagDataDigest != w.Digests&DataDigest || dataOffset < end || dataEnd <= dataOffset || !isData && kind != CapsuleCmd:
		return 0, FaultField
	case isData:
		return w.receiveData(p, dataOffset, dataEnd)
	case dataEnd-dataOffset > w.maxInCapsule:
		return 0, FaultLimit
	case len(p) < total:
		return 0, 0
	}
	data := p[dataOffset:dataEnd]
	return total, w.handler.Message(kind, header, data, dataEnd == total || matches(data, p[dataEnd:]))
}

func (w *Wire) receiveData(p []byte, dataOffset, dataEnd int) (int, Fault) {
	if len(p) < dataOffset {
		return 0, 0
	}
	t := DecodeTransfer(p[commonSize:])
	if int(t.Length) != dataEnd-dataOffset {
		return 0, FaultField
	}
	destination, fault := w.handler.Destination(t, p[1])
	if fault == 0 {
		w.placed = destination
		w.Conn.Stream.Expect(destination)
	}
	return dataOffset, fault
}

func (w *Wire) receivePlain(p []byte, kind uint8, headerSize, total int) (int, Fault) {
	switch {
	case total > maxTermSize || kind <= ICResp && total != helloSize:
		return 0, FaultField
	case len(p) < headerSize:
		return 0, 0
	case kind > ICResp:
		w.Conn.Close(fmt.Errorf("the peer ended the connection, reporting %w", Fault(le.Uint16(p[commonSize:]))))
		return 0, 0
	case w.greeted:
		return 0, FaultSequence
	case le.Uint16(p[commonSize:]) != 0 || p[10] > 31:
		return 0, FaultUnsupported
	}
	w.greeted, w.alignment = true, 4*(int(p[10])+1)
	return total, w.handler.Greeted(Hello{p[10], p[11] & (HeaderDigest | DataDigest), le.Uint32(p[12:])})
}

func matches(data, digest []byte) bool { return crc32.Checksum(data, castagnoli) == le.Uint32(digest) }
