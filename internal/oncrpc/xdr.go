// Package oncrpc holds the codecs of XDR (RFC 4506), ONC RPC (RFC 5531) and RPC-over-RDMA version 1
// (RFC 8166, RFC 8797). It does no I/O.
package oncrpc

import (
	"encoding/binary"
	"slices"
)

// Padding returns the zeros that follow n bytes of opaque data.
func Padding(n int) int { return -n & 3 }

// Reader decodes XDR in place. After a fault it returns zeros, so one look at Bad checks a whole message.
type Reader struct {
	Rest []byte
	Bad  bool
}

// Fail marks the message as malformed.
func (r *Reader) Fail() { r.Rest, r.Bad = nil, true }

// Uint32 reads an unsigned int.
func (r *Reader) Uint32() uint32 {
	if len(r.Rest) < 4 {
		r.Fail()
		return 0
	}
	v := binary.BigEndian.Uint32(r.Rest)
	r.Rest = r.Rest[4:]
	return v
}

// Uint64 reads an unsigned hyper.
func (r *Reader) Uint64() uint64 {
	if len(r.Rest) < 8 {
		r.Fail()
		return 0
	}
	v := binary.BigEndian.Uint64(r.Rest)
	r.Rest = r.Rest[8:]
	return v
}

// Enum reads a value from 0 to last.
func (r *Reader) Enum(last uint32) uint32 {
	v := r.Uint32()
	if v > last {
		r.Fail()
		return 0
	}
	return v
}

// Bool reads a boolean, or whether an optional item follows.
func (r *Reader) Bool() bool { return r.Enum(1) == 1 }

// Fixed reads n bytes and their padding. The result is a part of the message.
func (r *Reader) Fixed(n int) []byte {
	if n+Padding(n) > len(r.Rest) {
		r.Fail()
		return nil
	}
	p := r.Rest[:n:n]
	r.Rest = r.Rest[n+Padding(n):]
	return p
}

// Opaque reads up to limit bytes with their length. The result is a part of the message.
func (r *Reader) Opaque(limit int) []byte { return r.Fixed(int(r.Enum(uint32(limit)))) }

// String is Opaque with a copy.
func (r *Reader) String(limit int) string { return string(r.Opaque(limit)) }

// Writer encodes XDR by appending.
type Writer []byte

// Extend adds n bytes, which the caller fills. For several fields that is much cheaper than appending each.
func (w *Writer) Extend(n int) []byte {
	at := len(*w)
	if cap(*w)-at < n {
		*w = slices.Grow(*w, n)
	}
	*w = (*w)[:at+n]
	return (*w)[at:]
}

// Uint32 writes unsigned ints.
func (w *Writer) Uint32(values ...uint32) {
	p := w.Extend(4 * len(values))
	for i, v := range values {
		binary.BigEndian.PutUint32(p[4*i:], v)
	}
}

// Uint64 writes unsigned hypers.
func (w *Writer) Uint64(values ...uint64) {
	p := w.Extend(8 * len(values))
	for i, v := range values {
		binary.BigEndian.PutUint64(p[8*i:], v)
	}
}

// Bool writes a boolean, and returns it so that an optional item can follow in an if statement.
func (w *Writer) Bool(v bool) bool {
	var last byte
	if v {
		last = 1
	}
	*w = append(*w, 0, 0, 0, last)
	return v
}

// Opaque writes bytes with their length and padding.
func (w *Writer) Opaque(p []byte) { putOpaque(w, p) }

// String is Opaque for a string.
func (w *Writer) String(s string) { putOpaque(w, s) }

func putOpaque[T string | []byte](w *Writer, p T) {
	w.Uint32(uint32(len(p)))
	*w = append(append(*w, p...), "\x00\x00\x00"[:Padding(len(p))]...)
}
