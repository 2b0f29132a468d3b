package testbed

import (
	"encoding/binary"
	"io"
)

const editSize = 3

// Garble changes what the server sends from now on, over all connections. Each three bytes of edits are a
// big-endian count of bytes to leave alone, and the bits to flip in the next one.
func (r *Relay) Garble(edits []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.edits, r.passed = edits, 0
}

type garbled struct {
	relay *Relay
	from  io.Reader
}

func (g garbled) Read(p []byte) (int, error) {
	n, err := g.from.Read(p)
	r := g.relay
	r.mu.Lock()
	defer r.mu.Unlock()
	for rest := p[:n]; len(r.edits) >= editSize; r.edits, r.passed = r.edits[editSize:], 0 {
		at := int(binary.BigEndian.Uint16(r.edits)) - r.passed
		if at >= len(rest) {
			r.passed += len(rest)
			break
		}
		rest[at] ^= r.edits[2]
		rest = rest[at+1:]
	}
	return n, err
}
