package iwarp

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// offerBatch is how many completions gather before the consumer is asked to poll.
const offerBatch = 64

type receiver struct {
	receives   *receiveQueue
	receiveMSN [queueCount]uint32
	header     segment // of the FPDU being received
	placing    bool    // its payload is on its way to memory
	skip       int     // what is left of its trailer

	assembling bool // message has the first segments of a SEND
	message    receive
	assembled  int

	passing   []byte // a WRITE that goes to the consumer with the immediate that follows it
	passingTo uint64

	written, lastWrite int                // bytes of the current and the last whole WRITE
	readPlaced         int                // bytes of the current READ response
	responses          fifo.Queue[uint64] // stream positions after READ responses that may be unsent
}

// Receive implements stream.Receiver.
func (q *qp) Receive(p []byte) int {
	if q.skip > 0 {
		n := min(q.skip, len(p))
		q.skip -= n
		return n
	}
	if len(p) < untaggedHeaderSize {
		return 0
	}
	if !q.heard {
		q.heard = true
		if q.corked {
			q.stream.Cork(false)
		}
	}
	used := q.receiveSends(p)
	if used == 0 {
		f := q.header.decode(p)
		if f == 0 {
			used, f = q.receiveSegment(p)
		}
		if f != 0 {
			q.terminate(f)
			return 0
		}
	}
	if q.cq.pending() >= offerBatch {
		q.cq.offer()
	}
	return used
}

// receiveSends is a short cut for the usual input: SENDs that are each one whole FPDU without a CRC. It stops at
// anything else, also at a fault, and returns the bytes that it has used.
func (q *qp) receiveSends(p []byte) (used int) {
	const control = (ddpLast|ddpVersion)<<8 | rdmapVersion | uint16(opSend)
	be, receives := binary.BigEndian, q.receives
	if q.crc || q.assembling {
		return 0
	}
	for len(p) >= untaggedHeaderSize && len(receives.posted) > 0 && q.cq.pending() < min(offerBatch, q.cq.capacity) {
		end, top := int(be.Uint16(p))+2, len(receives.posted)-1
		size, whole := end-untaggedHeaderSize, end+-end&3+crcSize
		if be.Uint16(p[2:]) != control || be.Uint32(p[8:]) != queueSend || be.Uint64(p[12:]) != uint64(q.receiveMSN[queueSend])<<32 ||
			whole > len(p) || size < 0 || size > len(receives.posted[top].buffer) {
			break
		}
		c := q.cq.add()
		c.ID, c.QP, c.Length, c.Message = receives.posted[top].id, q.number, uint32(size), p[untaggedHeaderSize:end]
		receives.posted = receives.posted[:top]
		q.receiveMSN[queueSend]++
		q.lastWrite = 0
		p, used = p[whole:], used+whole
	}
	return used
}

func (q *qp) receiveSegment(p []byte) (int, fault) {
	h := &q.header
	start := h.headerSize()
	end := start + h.payload + h.trailerSize()
	whole := len(p) >= end
	// Data must not be placed before its CRC is checked.
	if !whole && (q.crc || !h.tagged || h.payload == 0) {
		return 0, 0
	}
	if q.crc && crc32.Checksum(p[:end-crcSize], castagnoli) != binary.LittleEndian.Uint32(p[end-crcSize:]) {
		return 0, faultCRC
	}
	if !h.tagged {
		if h.queue == queueSend && !q.assembling && !q.takeReceive() {
			return 0, 0
		}
		return end, q.receiveUntagged(p[start : start+h.payload])
	}
	destination, f := q.taggedDestination()
	switch {
	case f != 0:
		return 0, f
	case whole:
		if q.mayPassThrough(p[end:]) {
			q.passing, q.passingTo = p[start:start+h.payload], h.offset
		} else {
			copy(destination, p[start:])
		}
		q.taggedPlaced()
		return end, 0
	}
	q.placing = true
	q.stream.Expect(destination)
	return start, 0
}

// mayPassThrough reports whether the segment is a whole WRITE that need not be copied: its region allows
// that, and its immediate is next in the input and has a receive, so that it completes before p is gone.
func (q *qp) mayPassThrough(p []byte) bool {
	h := &q.header
	if h.op != opWrite || h.payload == 0 || h.stag&regionKeyBit == 0 || q.lastRegion.access&rdma.PassThrough == 0 ||
		!h.last || q.written > 0 || q.assembling || len(p) < untaggedHeaderSize+immediateSize+crcSize {
		return false
	}
	var next segment
	if next.decode(p) != 0 || next.tagged || next.op != opImmediate || next.payload != immediateSize || !q.receives.take(&q.message) {
		return false
	}
	q.assembling, q.assembled = true, 0
	return true
}

// Placed implements stream.Receiver.
func (q *qp) Placed() {
	q.placing, q.skip = false, q.header.trailerSize()
	q.taggedPlaced()
}

// Settled implements stream.Settler.
func (q *qp) Settled() {
	q.cq.offer()
	q.cq.detach(q)
}

func (q *qp) taggedDestination() ([]byte, fault) {
	h := &q.header
	switch {
	case h.op == opWrite && h.payload == 0:
		return nil, 0 // an empty WRITE names no memory
	case h.op == opWrite:
		return q.resolve(h.stag, h.offset, h.payload, rdma.RemoteWrite)
	case h.op != opReadResponse || q.readsSent == 0:
		return nil, faultOpcode
	case h.stag != sinkKey:
		return nil, faultKey
	}
	rest := q.reads.At(0).sink[q.readPlaced:]
	if h.offset != uint64(q.readPlaced) || h.payload > len(rest) || h.last && h.payload != len(rest) {
		return nil, faultRange
	}
	return rest[:h.payload], 0
}

func (q *qp) taggedPlaced() {
	h := &q.header
	if h.op == opWrite {
		if q.written += h.payload; h.last {
			q.lastWrite, q.written = q.written, 0
		}
		return
	}
	if q.readPlaced += h.payload; h.last {
		q.reads.Pop()
		q.readPlaced = 0
		q.readsSent--
		q.readsDone++
		q.requestReads()
		q.retire()
	}
}

// takeReceive finds a buffer for the next message, or stops reading until one is posted.
func (q *qp) takeReceive() bool {
	if !q.receives.take(&q.message) {
		q.cq.offer() // consumers repost what they poll
		if q.stream.Closing() {
			return false
		}
		if !q.receives.take(&q.message) {
			q.receives.starved = append(q.receives.starved, q)
			q.stream.Pause()
			return false
		}
	}
	q.assembling, q.assembled = true, 0
	return true
}

func (q *qp) receiveUntagged(payload []byte) fault {
	h := &q.header
	switch {
	case h.queue >= queueCount:
		return faultQueue
	case h.queue == queueTerminate && h.op == opTerminate && len(payload) >= 2:
		q.stream.Close(fmt.Errorf("the peer ended the connection, reporting %w", fault(binary.BigEndian.Uint16(payload))))
		return 0
	case h.msn != q.receiveMSN[h.queue]:
		return faultSequence
	}
	if h.last {
		q.receiveMSN[h.queue]++
	}
	single := h.last && h.offset == 0
	switch {
	case h.queue == queueSend && (h.op == opSend || h.op == opSendSolicited):
		return q.receiveSend(payload)
	case h.queue == queueSend && (h.op == opImmediate || h.op == opImmediateSolicited):
		if !single || len(payload) != immediateSize || q.assembled != 0 {
			return faultLength
		}
		if c := q.completeReceive(q.lastWrite); c != nil {
			c.HasImmediate, c.Written, c.Immediate = true, true, binary.BigEndian.Uint32(payload)
			c.Message, c.Address = q.passing, q.passingTo
		}
		q.passing = nil
		return 0
	case h.queue == queueRead && h.op == opReadRequest:
		if !single || len(payload) != readRequestSize {
			return faultLength
		}
		return q.answerRead(payload)
	}
	return faultOpcode
}

func (q *qp) receiveSend(payload []byte) fault {
	h := &q.header
	switch {
	case h.offset != uint64(q.assembled):
		return faultOffset
	case len(payload) > len(q.message.buffer)-q.assembled:
		return faultTooLong
	case h.last && q.assembled == 0:
		if c := q.completeReceive(len(payload)); c != nil {
			c.Message = payload
		}
		return 0
	}
	if q.assembled += copy(q.message.buffer[q.assembled:], payload); h.last {
		q.completeReceive(q.assembled)
	}
	return 0
}

func (q *qp) completeReceive(length int) *rdma.Completion {
	q.assembling, q.lastWrite = false, 0
	c := q.complete(q.message.id, rdma.Success)
	if c != nil {
		c.Length = uint32(length)
	}
	return c
}

func (q *qp) answerRead(request []byte) fault {
	for q.responses.Len() > 0 && *q.responses.At(0) <= q.stream.Sent() {
		q.responses.Pop()
	}
	if q.responses.Len() >= maxReads {
		return faultNoBuffer
	}
	length, key := binary.BigEndian.Uint32(request[12:]), binary.BigEndian.Uint32(request[16:])
	var source []byte
	if length > 0 {
		var f fault
		if source, f = q.resolve(key, binary.BigEndian.Uint64(request[20:]), int(length), rdma.RemoteRead); f != 0 {
			return f
		}
	}
	response := segment{op: opReadResponse, tagged: true, stag: binary.BigEndian.Uint32(request), offset: binary.BigEndian.Uint64(request[4:])}
	q.emit(&response, nil, &rdma.Local{Bytes: source})
	q.responses.Push(q.stream.Queued())
	if b := q.binding(key); b != nil {
		b.busyUntil = q.stream.Queued()
	}
	return 0
}
