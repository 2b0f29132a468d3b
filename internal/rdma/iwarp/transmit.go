package iwarp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// sinkKey names the destination of every READ. A response is matched to the oldest request and checked
// against it, so the sink needs no registration and the peer can reach nothing else.
const sinkKey = 1

var (
	errNoReads = errors.New("the peer accepts no RDMA READ")
	noData     rdma.Local
)

// signaled is a request that will complete.
type signaled struct {
	id        uint64
	sentAt    uint64 // the stream position after it
	readsDone uint64 // the READs that must have finished, itself included
}

type read struct {
	sink   []byte
	source rdma.Remote
}

type transmitter struct {
	sendMSN    [queueCount]uint32
	unfinished fifo.Queue[signaled]
	reads      fifo.Queue[read] // the first readsSent are on the wire
	readsSent  int
	readsOut   int
	readsDone  uint64
	notifying  bool
	early      []rdma.Send // posted before the handshake ended
	control    [readRequestSize]byte
}

func (q *qp) PostSend(s *rdma.Send) {
	if q.stream == nil {
		post := *s
		post.Inline = bytes.Clone(s.Inline)
		q.early = append(q.early, post)
		return
	}
	switch s.Op {
	case rdma.OpSend:
		q.emitUntagged(&segment{op: opSend}, s.Inline, &s.Data)
	case rdma.OpSendInvalidate:
		q.emitUntagged(&segment{op: opSendInvalidate, stag: s.Remote.Key}, s.Inline, &s.Data)
	case rdma.OpWrite, rdma.OpWriteImmediate:
		write := segment{op: opWrite, tagged: true, stag: s.Remote.Key, offset: s.Remote.Address}
		if s.InlineLast && len(s.Data.Bytes) > 0 {
			q.emitAround(&write, nil, &s.Data, s.Inline)
		} else {
			q.emit(&write, s.Inline, &s.Data)
		}
		if s.Op == rdma.OpWriteImmediate {
			binary.BigEndian.PutUint64(q.control[:], uint64(s.Immediate)<<32)
			q.emitUntagged(&segment{op: opImmediate}, q.control[:immediateSize], &noData)
		}
	case rdma.OpRead:
		if q.readsOut == 0 {
			q.stream.Close(errNoReads)
		}
		q.reads.Push(read{s.Data.Bytes, s.Remote})
		q.requestReads()
	}
	if s.Signaled {
		q.unfinished.Push(signaled{s.ID, q.stream.Queued(), q.readsDone + uint64(q.reads.Len())})
		if !q.notifying {
			q.notifying = true
			q.stream.Notify((*retirer)(q))
		}
	}
}

func (q *qp) sendEarlyPosts() {
	for i := range q.early {
		q.PostSend(&q.early[i])
	}
	q.early = nil
}

func (q *qp) requestReads() {
	for ; q.readsSent < min(q.readsOut, q.reads.Len()); q.readsSent++ {
		r, p := q.reads.At(q.readsSent), q.control[:]
		binary.BigEndian.PutUint32(p, sinkKey)
		binary.BigEndian.PutUint64(p[4:], 0)
		binary.BigEndian.PutUint32(p[12:], uint32(len(r.sink)))
		binary.BigEndian.PutUint32(p[16:], r.source.Key)
		binary.BigEndian.PutUint64(p[20:], r.source.Address)
		q.emitUntagged(&segment{op: opReadRequest, queue: queueRead}, p, &noData)
	}
}

// retirer runs when the stream has sent a signaled request.
type retirer qp

func (r *retirer) Run() {
	q := (*qp)(r)
	if q.stream.Closing() {
		return
	}
	q.retire()
	last := q.unfinished.Len() - 1
	if q.notifying = last >= 0 && q.unfinished.At(last).sentAt > q.stream.Sent(); q.notifying {
		q.stream.Notify(r)
	}
	q.cq.offer()
}

// retire completes, in order, the requests that are done.
func (q *qp) retire() {
	for q.unfinished.Len() > 0 {
		if s := q.unfinished.At(0); s.sentAt > q.stream.Sent() || s.readsDone > q.readsDone {
			return
		}
		q.complete(q.unfinished.Pop().id, rdma.Success)
	}
}

func (q *qp) emitUntagged(s *segment, inline []byte, data *rdma.Local) {
	s.msn = q.sendMSN[s.queue]
	q.sendMSN[s.queue]++
	q.emit(s, inline, data)
}

// emit queues one message, inline and then data, in as many FPDUs as it takes.
func (q *qp) emit(s *segment, inline []byte, data *rdma.Local) {
	if s.payload = len(inline) + len(data.Bytes); q.crc || s.payload%4 != 0 || len(data.Bytes) > maxPayload {
		q.emitAround(s, inline, data, nil)
		return
	}
	// The usual message is one FPDU, with neither padding nor a CRC.
	s.last = true
	size := s.headerSize() + len(inline)
	if len(data.Bytes) == 0 {
		size += crcSize
	}
	p := q.stream.Append(size)
	s.encode(p)
	if p = p[s.headerSize():]; len(inline) > 0 {
		p = p[copy(p, inline):]
	}
	if len(data.Bytes) > 0 {
		q.stream.Queue(data.Bytes, data.Lent, data.Given)
		p = q.stream.Append(crcSize)
	}
	binary.LittleEndian.PutUint32(p, 0)
}

// emitAround is emit with more inline bytes behind data, which then must not be empty.
func (q *qp) emitAround(s *segment, inline []byte, data *rdma.Local, ending []byte) {
	for rest := data.Bytes; !s.last; inline = nil {
		part := rest[:min(len(rest), maxPayload)]
		rest = rest[len(part):]
		var tail []byte
		if s.last = len(rest) == 0; s.last {
			tail = ending
		}
		s.payload = len(inline) + len(part) + len(tail)
		headerSize, trailerSize := s.headerSize(), s.trailerSize()

		var head, trailer []byte
		if len(part) == 0 {
			whole := q.stream.Append(headerSize + len(inline) + trailerSize)
			head, trailer = whole[:headerSize+len(inline)], whole[headerSize+len(inline):]
		} else {
			head = q.stream.Append(headerSize + len(inline))
		}
		s.encode(head)
		copy(head[headerSize:], inline)
		var sum uint32
		if q.crc {
			sum = crc32.Update(crc32.Checksum(head, castagnoli), castagnoli, part)
			sum = crc32.Update(sum, castagnoli, tail)
		}
		if len(part) > 0 {
			q.stream.Queue(part, data.Lent, data.Given)
			trailer = q.stream.Append(len(tail) + trailerSize)
			trailer = trailer[copy(trailer, tail):]
		}
		padding := trailer[:trailerSize-crcSize]
		if len(padding) > 0 {
			clear(padding)
			if q.crc {
				sum = crc32.Update(sum, castagnoli, padding)
			}
		}
		binary.LittleEndian.PutUint32(trailer[len(padding):], sum)
		s.offset += uint64(s.payload)
	}
}

// terminate tells the peer what it did wrong, and ends the connection.
func (q *qp) terminate(f fault) {
	binary.BigEndian.PutUint32(q.control[:], uint32(f)<<16)
	q.emitUntagged(&segment{op: opTerminate, queue: queueTerminate}, q.control[:4], &noData)
	q.stream.Close(f)
}
