package oncrpc

import (
	"encoding/binary"

	"github.com/millrace-storage/millrace/internal/rdma"
)

// Kinds of RPC-over-RDMA message.
const (
	RDMAMessage   = 0 // the RPC message follows the header
	RDMANoMessage = 1 // it is in a position-zero Read chunk, or in the Reply chunk
	RDMAError     = 4
)

// Codes that follow the header of an RDMAError.
const (
	ErrorVersion = 1
	ErrorChunk   = 2
)

// RDMAVersion is the version of the transport.
const RDMAVersion = 1

// PlainHeader is the length of a transport header without chunks.
const PlainHeader = 28

// MaxSegments bounds the Read list, the Write list and the Reply chunk, each.
const MaxSegments = 64

// ReadSegment is a part of a call that the server fetches. Those with one position form a chunk.
type ReadSegment struct {
	Position uint32
	rdma.Remote
}

// RDMAHeader is the transport header. Decode reuses its slices.
type RDMAHeader struct {
	XID, Version, Credits, Kind uint32

	Reads []ReadSegment
	// Writes holds the segments of all Write chunks, and WriteEnds where in it each chunk ends.
	Writes    []rdma.Remote
	WriteEnds []int
	// Reply is absent if it is empty.
	Reply []rdma.Remote
}

// ClearChunks empties the three lists.
func (h *RDMAHeader) ClearChunks() {
	h.Reads = h.Reads[:0] // one at a time, which stores only the lengths
	h.Writes = h.Writes[:0]
	h.WriteEnds = h.WriteEnds[:0]
	h.Reply = h.Reply[:0]
}

// Decode reads the fixed part and, for a known version and a kind that has them, the chunk lists.
func (h *RDMAHeader) Decode(r *Reader) {
	h.ClearChunks()
	if p, be := r.Rest, binary.BigEndian; len(p) >= PlainHeader && be.Uint32(p[4:]) == RDMAVersion && be.Uint64(p[12:])|be.Uint64(p[20:]) == 0 {
		h.XID, h.Version, h.Credits, h.Kind = be.Uint32(p), RDMAVersion, be.Uint32(p[8:]), RDMAMessage
		r.Rest = p[PlainHeader:]
		return
	}
	h.XID, h.Version, h.Credits, h.Kind = r.Uint32(), r.Uint32(), r.Uint32(), r.Uint32()
	if h.Version != RDMAVersion || h.Kind > RDMANoMessage {
		return
	}
	for r.Bool() {
		if h.Reads = append(h.Reads, ReadSegment{r.Uint32(), decodeSegment(r)}); len(h.Reads) > MaxSegments {
			r.Fail()
		}
	}
	for r.Bool() {
		h.Writes = decodeChunk(r, h.Writes)
		if h.WriteEnds = append(h.WriteEnds, len(h.Writes)); len(h.WriteEnds) > MaxSegments {
			r.Fail()
		}
	}
	if r.Bool() {
		h.Reply = decodeChunk(r, h.Reply)
	}
}

func decodeSegment(r *Reader) rdma.Remote {
	return rdma.Remote{Key: r.Uint32(), Length: r.Uint32(), Address: r.Uint64()}
}

func decodeChunk(r *Reader, list []rdma.Remote) []rdma.Remote {
	for range r.Enum(uint32(MaxSegments - len(list))) {
		list = append(list, decodeSegment(r))
	}
	return list
}

// IsPlain reports whether the message is all inline, and offers no chunk.
func (h *RDMAHeader) IsPlain() bool {
	return h.Kind == RDMAMessage && len(h.Reads)+len(h.WriteEnds)+len(h.Reply) == 0
}

// EncodePlain fills in the header of a plain message.
func EncodePlain(p []byte, xid, credits uint32) {
	*(*[PlainHeader]byte)(p) = [PlainHeader]byte{7: RDMAVersion}
	binary.BigEndian.PutUint32(p, xid)
	binary.BigEndian.PutUint32(p[8:], credits)
}

// Encode writes the header of a message that is not an RDMAError.
func (h *RDMAHeader) Encode(w *Writer) {
	if h.IsPlain() {
		EncodePlain(w.Extend(PlainHeader), h.XID, h.Credits)
		return
	}
	w.Uint32(h.XID, RDMAVersion, h.Credits, h.Kind)
	for _, s := range h.Reads {
		w.Uint32(1, s.Position)
		encodeSegment(w, s.Remote)
	}
	w.Bool(false)
	start := 0
	for _, end := range h.WriteEnds {
		encodeChunk(w, h.Writes[start:end])
		start = end
	}
	if w.Bool(false); len(h.Reply) > 0 {
		encodeChunk(w, h.Reply)
	} else {
		w.Bool(false)
	}
}

func encodeSegment(w *Writer, s rdma.Remote) {
	w.Uint32(s.Key, s.Length)
	w.Uint64(s.Address)
}

func encodeChunk(w *Writer, chunk []rdma.Remote) {
	w.Uint32(1, uint32(len(chunk)))
	for _, s := range chunk {
		encodeSegment(w, s)
	}
}

// FirstWrite returns the Write chunk that takes a reply's data. It is empty if the data is to be inline.
func (h *RDMAHeader) FirstWrite() []rdma.Remote {
	if len(h.WriteEnds) == 0 {
		return nil
	}
	return h.Writes[:h.WriteEnds[0]]
}

// ChunkLength adds up a chunk's segments.
func ChunkLength(chunk []rdma.Remote) (total int64) {
	for _, s := range chunk {
		total += int64(s.Length)
	}
	return total
}

// SoleKey returns the key that all of a call's chunks share, or zero.
func (h *RDMAHeader) SoleKey() (key uint32) {
	several := false
	note := func(s rdma.Remote) { several, key = several || key != 0 && key != s.Key, s.Key }
	for _, s := range h.Reads {
		note(s.Remote)
	}
	for _, chunks := range [...][]rdma.Remote{h.Writes, h.Reply} {
		for _, s := range chunks {
			note(s)
		}
	}
	if several {
		return 0
	}
	return key
}

// Terms is what one end says of itself when it connects (RFC 8797).
type Terms struct {
	Send, Receive int // the longest messages, in whole KiB
	// Invalidation lets a reply invalidate a key of its call, if both ends say so.
	Invalidation bool
}

const inlineMagic = 0xF6AB0E18

// MaxInlineSize is the most that either end offers. A transfer of 8 KiB fits, with its headers.
const MaxInlineSize = 9 << 10

// Marshal returns the private data.
func (s Terms) Marshal() []byte {
	var flags byte
	if s.Invalidation {
		flags = 1
	}
	return append(binary.BigEndian.AppendUint32(nil, inlineMagic), 1, flags, byte(s.Send>>10-1), byte(s.Receive>>10-1))
}

// ParseTerms reads a peer's private data. A peer that sends none has the sizes of RFC 8166.
func ParseTerms(p []byte) Terms {
	for ; len(p) >= 8; p = p[1:] { // other layers may put bytes of their own in front
		if binary.BigEndian.Uint32(p) == inlineMagic && p[4] == 1 {
			return Terms{Send: (int(p[6]) + 1) << 10, Receive: (int(p[7]) + 1) << 10, Invalidation: p[5]&1 != 0}
		}
	}
	return Terms{Send: 1 << 10, Receive: 1 << 10}
}
