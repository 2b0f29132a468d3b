package iscsi

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const digestSize = 4

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// At error recovery level 0 a damaged PDU ends its connection.
var (
	errHeaderDigest = errors.New("iSCSI: a header digest mismatch")
	errDataDigest   = errors.New("iSCSI: a data digest mismatch")
)

// Handler takes the PDUs of a TCP connection. Headers and data are valid only during a call.
type Handler interface {
	// PDU takes anything but Data-In and Data-Out.
	PDU(h *Header, data []byte)
	// Destination returns the h.DataLength() bytes where a data PDU belongs, or false to have it dropped.
	// After false it may be asked again.
	Destination(h *Header) ([]byte, bool)
	// Arrived says that the destination is full and intact.
	Arrived(h *Header)
}

// TCP frames PDUs on a stream.
type TCP struct {
	Conn *engine.TCPConn
	// The digests start once the login is over.
	HeaderDigest, DataDigest bool

	handler Handler
	placing Header
	placed  []byte // its data, until the padding and digest have come too
}

// Init ties the framing to a connection.
func (w *TCP) Init(conn *engine.TCPConn, handler Handler) { w.Conn, w.handler = conn, handler }

func padding(length int) int { return -length & 3 }

// trailerSize returns what follows a data segment.
func (w *TCP) trailerSize(length int) int {
	if w.DataDigest && length > 0 {
		return padding(length) + digestSize
	}
	return padding(length)
}

func dataDigest(data, pad []byte) uint32 {
	return crc32.Update(crc32.Checksum(data, castagnoli), castagnoli, pad)
}

func (w *TCP) intact(data, trailer []byte) bool {
	pad := padding(len(data))
	if w.DataDigest && len(data) > 0 && dataDigest(data, trailer[:pad]) != binary.LittleEndian.Uint32(trailer[pad:]) {
		w.Conn.Close(errDataDigest)
		return false
	}
	return true
}

// Receive implements stream.Receiver.
func (w *TCP) Receive(p []byte) int {
	if w.placed != nil {
		return w.receiveTrailer(p)
	}
	if len(p) < HeaderSize {
		return 0
	}
	h := (*Header)(p)
	start, length := HeaderSize+h.extraLength(), h.DataLength()
	if w.HeaderDigest {
		if start += digestSize; len(p) >= start && crc32.Checksum(p[:start-digestSize], castagnoli) != binary.LittleEndian.Uint32(p[start-digestSize:]) {
			w.Conn.Close(errHeaderDigest)
			return 0
		}
	}
	if len(p) < start {
		return 0
	}
	end := start + length + w.trailerSize(length)
	isData := h.Opcode() == OpDataIn || h.Opcode() == OpDataOut
	if isData {
		if to, wanted := w.handler.Destination(h); wanted {
			return w.place(h, to, p, start, end)
		}
	}
	switch {
	case length > MaxSegment:
		w.Conn.Close(fmt.Errorf("iSCSI: a PDU with %d bytes of data, above the limit of %d", length, MaxSegment))
		return 0
	case len(p) < end:
		return 0
	case !isData && w.intact(p[start:start+length], p[start+length:]):
		w.handler.PDU(h, p[start:start+length])
	}
	return end
}

func (w *TCP) place(h *Header, to, p []byte, start, end int) int {
	if len(p) < end {
		w.placing, w.placed = *h, to
		w.Conn.Stream.Expect(to)
		return start
	}
	if copy(to, p[start:]); w.intact(to, p[start+len(to):]) {
		w.handler.Arrived(h)
	}
	return end
}

// Placed implements stream.Receiver.
func (w *TCP) Placed() { w.receiveTrailer(nil) }

func (w *TCP) receiveTrailer(p []byte) int {
	data := w.placed
	size := w.trailerSize(len(data))
	if len(p) < size {
		return 0
	}
	if w.placed = nil; w.intact(data, p) {
		w.handler.Arrived(&w.placing)
	}
	return size
}

var zeros [3]byte

// Send queues a PDU, without copying its data: see engine.TCPConn.Queue.
func (w *TCP) Send(h *Header, data rdma.Local) {
	w.sendHeader(h, len(data.Bytes))
	if len(data.Bytes) > 0 {
		w.Conn.Queue(data)
		w.sendTrailer(data.Bytes)
	}
}

// SendCopy queues a PDU and a copy of its data.
func (w *TCP) SendCopy(h *Header, data []byte) {
	w.sendHeader(h, len(data))
	w.Conn.Stream.Copy(data)
	w.sendTrailer(data)
}

func (w *TCP) sendHeader(h *Header, length int) {
	h.setDataLength(length)
	w.Conn.Stream.Copy(h[:])
	if w.HeaderDigest {
		binary.LittleEndian.PutUint32(w.Conn.Stream.Append(digestSize), crc32.Checksum(h[:], castagnoli))
	}
}

func (w *TCP) sendTrailer(data []byte) {
	pad := zeros[:padding(len(data))]
	w.Conn.Stream.Copy(pad)
	if w.DataDigest && len(data) > 0 {
		binary.LittleEndian.PutUint32(w.Conn.Stream.Append(digestSize), dataDigest(data, pad))
	}
}
