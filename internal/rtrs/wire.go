// Package rtrs is both ends of RTRS, the RDMA transport under Linux's RNBD.
//
// A session has paths, and a path has connections: number 0 for heartbeats and user messages, the others
// for I/O. The server owns numbered chunks of memory. A client writes data, a user message and a header into
// a free one, with an immediate that says where the header is, and the reply is another immediate.
package rtrs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"strings"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/rdma"
)

var le = binary.LittleEndian

const (
	magic          = 0x1BBD
	version        = 0x0200
	connectSize    = 56
	maxConnections = 4096
	// flagNewKeys says that each reply replaces its chunk's key: Linux's always_invalidate.
	flagNewKeys = 2
)

// The types of messages.
const (
	typeInfoRequest = iota
	typeInfoReply
	typeWrite
	typeRead
	typeNewKey
)

// The sizes of messages and their parts.
const (
	maxName         = 254
	infoRequestSize = 272
	infoReplySize   = 8
	descriptorSize  = 16
	writeHeaderSize = 4
	readHeaderSize  = 8
	newKeySize      = 8
)

// An immediate is a kind, in its top four bits, and a payload.
const (
	payloadBits = 28
	payloadMask = 1<<payloadBits - 1
	errnoShift  = 19

	kindRequest          = 0 << payloadBits
	kindReply            = 1 << payloadBits
	kindReplyInvalidated = 2 << payloadBits
	kindHeartbeat        = 8 << payloadBits
	kindHeartbeatAck     = 9 << payloadBits

	// heartbeatNews, as a heartbeat's payload, says that something has changed. Linux ignores the payload.
	heartbeatNews = 1
)

// ErrNoImmediate says that one end cannot carry RTRS.
var ErrNoImmediate = errors.New("RNBD needs RDMA WRITE with immediate data, which iWARP devices such as siw lack: use RoCE or InfiniBand, or Millrace's software fabric at both ends")

func checkGreeting(p []byte, at int) error {
	switch {
	case len(p) < connectSize:
		return fmt.Errorf("%d bytes are too few for an RTRS greeting", len(p))
	case le.Uint16(p[at:]) != magic:
		return fmt.Errorf("the peer does not speak RTRS: its magic number is %#x", le.Uint16(p[at:]))
	case p[at+3] != version>>8:
		return fmt.Errorf("the peer speaks RTRS version %d, not %d", p[at+3], version>>8)
	}
	return nil
}

// connectRequest is the private data of a connection request.
type connectRequest struct {
	index, count  int // of the path's connections
	reconnects    uint16
	path, session uuid.UUID
	mayCreate     bool // the session
}

func (r connectRequest) encode() []byte {
	p := make([]byte, connectSize)
	for i, field := range []uint16{magic, version, uint16(r.index), uint16(r.count), r.reconnects} {
		le.PutUint16(p[2+2*i:], field)
	}
	copy(p[12:], r.path[:])
	copy(p[28:], r.session[:])
	if r.mayCreate {
		p[44] = 1
	}
	return p
}

func decodeConnectRequest(p []byte) (r connectRequest, err error) {
	if err := checkGreeting(p, 2); err != nil {
		return r, err
	}
	r = connectRequest{
		index: int(le.Uint16(p[6:])), count: int(le.Uint16(p[8:])), reconnects: le.Uint16(p[10:]),
		path: uuid.UUID(p[12:28]), session: uuid.UUID(p[28:44]), mayCreate: p[44]&1 != 0,
	}
	if r.count > maxConnections || r.index >= r.count {
		return r, fmt.Errorf("connection %d of %d: a path has at most %d, counted from 0", r.index, r.count, maxConnections)
	}
	return r, nil
}

// geometry is the number and size of a path's chunks.
type geometry struct{ depth, maxData, maxHeader int }

func (g geometry) chunkSize() int { return g.maxData + g.maxHeader }

// offsetBits is how much of a request's immediate is left for the offset of its header.
func (g geometry) offsetBits() int { return payloadBits - bits.Len(uint(g.depth-1)) }

// connectReply is the private data of an acceptance, or with errno of a refusal.
type connectReply struct {
	errno unix.Errno
	geometry
	flags uint32
}

func (r connectReply) encode() []byte {
	p := make([]byte, connectSize)
	for i, field := range []uint16{magic, version, -uint16(r.errno), uint16(r.depth)} {
		le.PutUint16(p[2*i:], field)
	}
	for i, field := range []uint32{uint32(r.maxData), uint32(r.maxHeader), r.flags} {
		le.PutUint32(p[8+4*i:], field)
	}
	return p
}

func decodeConnectReply(p []byte) (r connectReply, err error) {
	if err := checkGreeting(p, 0); err != nil {
		return r, err
	}
	r = connectReply{
		errno: unix.Errno(-le.Uint16(p[4:])), flags: le.Uint32(p[16:]),
		geometry: geometry{int(le.Uint16(p[6:])), int(le.Uint32(p[8:])), int(le.Uint32(p[12:]))},
	}
	if r.errno == 0 && (r.depth < 2 || r.maxHeader < rdma.MaxInline || r.maxData < 512 || r.chunkSize() > 1<<r.offsetBits()) {
		return r, fmt.Errorf("cannot use %d chunks of %d data and %d header bytes", r.depth, r.maxData, r.maxHeader)
	}
	return r, nil
}

// CheckName refuses what cannot name a session.
func CheckName(name string) error {
	if name == "" || len(name) > maxName || strings.ContainsAny(name, "/.\x00") {
		return fmt.Errorf("%q cannot name a session: use 1 to %d bytes, without / or a dot", name, maxName)
	}
	return nil
}

func encodeInfoRequest(name string) []byte {
	p := make([]byte, infoRequestSize)
	copy(p[2:], name)
	return p
}

func decodeInfoRequest(p []byte) (name string, err error) {
	if len(p) < infoRequestSize || le.Uint16(p) != typeInfoRequest {
		return "", errors.New("the first message is not an RTRS info request")
	}
	text, _, _ := bytes.Cut(p[2:], []byte{0})
	return string(text), CheckName(string(text))
}

func appendDescriptor(p []byte, r rdma.Remote) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(p, r.Address), r.Key), r.Length)
}

func decodeDescriptor(p []byte) rdma.Remote {
	return rdma.Remote{Address: le.Uint64(p), Key: le.Uint32(p[8:]), Length: le.Uint32(p[12:])}
}

func encodeInfoReply(chunks rdma.Remote) []byte {
	return appendDescriptor([]byte{typeInfoReply, 0, 1, 0, 0, 0, 0, 0}, chunks)
}

// decodeInfoReply returns where each chunk is.
func decodeInfoReply(p []byte, g geometry) (chunks []rdma.Remote, err error) {
	if len(p) < infoReplySize || le.Uint16(p) != typeInfoReply || len(p) < infoReplySize+descriptorSize*int(le.Uint16(p[2:])) {
		return nil, errors.New("the first message is not an RTRS info reply")
	}
	size, left := uint32(g.chunkSize()), uint32(0)
	for i := range int(le.Uint16(p[2:])) {
		run := decodeDescriptor(p[infoReplySize+descriptorSize*i:])
		for ; run.Length >= size && len(chunks) < g.depth; run.Length -= size {
			chunks = append(chunks, rdma.Remote{Address: run.Address, Key: run.Key, Length: size})
			run.Address += uint64(size)
		}
		left |= run.Length
	}
	if left != 0 || len(chunks) != g.depth {
		return nil, fmt.Errorf("the server's memory is not %d chunks of %d bytes", g.depth, size)
	}
	return chunks, nil
}

// header follows the data and the user message in a chunk.
type header struct {
	write       bool
	messageSize int
	sink        rdma.Remote // where a read's data goes; of no length if it has none
}

// append never asks for remote invalidation, which memory registered from user space cannot take.
func (h header) append(p []byte) []byte {
	if h.write {
		return le.AppendUint16(le.AppendUint16(p, typeWrite), uint16(h.messageSize))
	}
	p = le.AppendUint16(le.AppendUint16(p, typeRead), uint16(h.messageSize))
	if h.sink.Length == 0 {
		return append(p, 0, 0, 0, 0)
	}
	return appendDescriptor(append(p, 0, 0, 1, 0), h.sink)
}

// decodeHeader reads the header at offset. The peer can change the chunk meanwhile, so it works on a copy.
func decodeHeader(chunk []byte, offset int) (h header, ok bool) {
	if offset < 0 || offset > len(chunk) {
		return h, false
	}
	var p [readHeaderSize + descriptorSize]byte
	size, need := copy(p[:], chunk[offset:]), writeHeaderSize
	h.messageSize = int(le.Uint16(p[2:]))
	switch kind, descriptors := le.Uint16(p[:]), le.Uint16(p[6:]); {
	case kind == typeWrite:
		h.write = true
	case kind != typeRead || descriptors > 1:
		return h, false
	case descriptors == 0:
		need = readHeaderSize
	default:
		need, h.sink = len(p), decodeDescriptor(p[readHeaderSize:])
	}
	return h, size >= need && h.messageSize <= offset
}

func encodeReply(chunk int, errno unix.Errno) uint32 {
	return kindReply | uint32(errno)<<errnoShift&payloadMask | uint32(chunk)
}

func decodeReply(immediate uint32) (chunk int, errno unix.Errno) {
	return int(immediate & (1<<errnoShift - 1)), unix.Errno(immediate & payloadMask >> errnoShift)
}

func decodeNewKey(p []byte, chunk int) (key uint32, ok bool) {
	if len(p) < newKeySize || le.Uint16(p) != typeNewKey || int(le.Uint16(p[2:])) != chunk {
		return 0, false
	}
	return le.Uint32(p[4:]), true
}
