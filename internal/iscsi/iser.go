package iscsi

import (
	"bytes"
	"errors"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const (
	iserHeaderSize = 28
	iserControl    = 0x10
	iserWriteValid = 0x08
	iserReadValid  = 0x04

	// maxLongMessages is generous: login and text PDUs go one at a time.
	maxLongMessages = 16

	// ISERMessageSize is the longest message, either way.
	ISERMessageSize = iserHeaderSize + HeaderSize + LoginSegment
)

// Both kinds of private data decline zero-based addresses. The first declines remote invalidation too.
var (
	ISERPrivateData  = []byte{0xc0, 0, 0, 0}
	ISERInvalidation = []byte{0x80, 0, 0, 0}
)

var (
	errISERMessage = errors.New("iSER: a malformed message")
	errUnread      = errors.New("iSER: the peer asks for text faster than it takes it")
)

// Buffer is the memory that an iSER command advertises. Its Length is not on the wire. As in Linux, a
// write's address is that of the data which did not come with the command.
type Buffer struct {
	rdma.Remote
	Write, Read bool // the command's direction; neither if there is no buffer
}

// ParseISER splits a message.
func ParseISER(message []byte) (h *Header, data []byte, b Buffer, err error) {
	if len(message) < iserHeaderSize+HeaderSize || message[0]&0xf0 != iserControl {
		return nil, nil, b, errISERMessage
	}
	h, data = (*Header)(message[iserHeaderSize:]), message[iserHeaderSize+HeaderSize:]
	if len(data) < h.extraLength()+h.DataLength() {
		return nil, nil, b, errISERMessage
	}
	if b.Write, b.Read = message[0]&iserWriteValid != 0, message[0]&iserReadValid != 0; b.Write {
		b.Key, b.Address = be.Uint32(message[4:]), be.Uint64(message[8:])
	} else if b.Read {
		b.Key, b.Address = be.Uint32(message[16:]), be.Uint64(message[20:])
	}
	return h, data[h.extraLength():][:h.DataLength()], b, nil
}

// ISER frames PDUs on an RDMA connection.
type ISER struct {
	Conn    *engine.Conn
	long    int // messages that hold a buffer, or wait for one
	encoded [rdma.MaxInline]byte
}

// Encode returns a message's headers, for a data segment of the given length. They are valid until the next call.
func (w *ISER) Encode(h *Header, length int, b Buffer) []byte {
	out := w.encoded[:iserHeaderSize+HeaderSize]
	*(*[iserHeaderSize]byte)(out) = [iserHeaderSize]byte{iserControl}
	if b.Write {
		out[0] |= iserWriteValid
		be.AppendUint64(be.AppendUint32(out[:4], b.Key), b.Address)
	} else if b.Read {
		out[0] |= iserReadValid
		be.AppendUint64(be.AppendUint32(out[:16], b.Key), b.Address)
	}
	h.setDataLength(length)
	*(*Header)(out[iserHeaderSize:]) = *h
	return out
}

// SendCopy posts a PDU and a copy of its data. A long one may have to wait for a buffer.
func (w *ISER) SendCopy(h *Header, data []byte) {
	headers := w.Encode(h, len(data), Buffer{})
	if len(headers)+len(data) <= rdma.MaxInline {
		w.Conn.Send(append(headers, data...), rdma.Local{}, nil)
		return
	}
	if w.long++; w.long > maxLongMessages {
		w.Conn.Close(errUnread)
		return
	}
	message, buffer := append(bytes.Clone(headers), data...), new(engine.Buffer)
	send := engine.CompleterFunc(func(err error) {
		if err == nil {
			copy(buffer.Bytes, message)
			w.Conn.Send(nil, buffer.Local, engine.CompleterFunc(func(error) {
				w.long--
				buffer.Release()
			}))
		}
	})
	if w.Conn.Share.Claim(buffer, len(message), send) {
		send(nil)
	}
}
