package dhchap

import (
	"fmt"
	"slices"
)

// Fields of the Authentication Send and Receive commands.
const (
	// Selector is their dword 10: the security protocol, and its two specific bytes.
	Selector = 0xe9<<24 | 1<<16 | 1<<8
	// MaxMessage holds any message, with the largest hash and group.
	MaxMessage = 4096
)

// kind is a message's first two bytes: its type, and above that its identifier.
type kind uint16

const (
	kindNegotiate kind = 0x0000
	kindChallenge kind = 0x0101
	kindReply     kind = 0x0201
	kindSuccess1  kind = 0x0301
	kindSuccess2  kind = 0x0401
	kindFailure2  kind = 0xf000 // from the host
	kindFailure1  kind = 0xf100 // from the controller
)

const (
	shortHeader    = 8 // of Negotiate and the failures
	longHeader     = 16
	descriptorSize = 64
	maxOffers      = 30 // of hashes, and of groups
	protocolID     = 1
)

// Failure is why an exchange failed, in the code that the wire gives it.
type Failure uint8

// The failures.
const (
	WrongKey Failure = 1 + iota
	unusableProtocol
	unusableChannel
	unusableHash
	unusableGroup
	badPayload
	badMessage
)

func (f Failure) Error() string {
	texts := []string{
		WrongKey: "the keys do not match", unusableProtocol: "no common protocol", unusableChannel: "a secure channel is not offered",
		unusableHash: "no common hash function", unusableGroup: "no common Diffie-Hellman group",
		badPayload: "a malformed message", badMessage: "a message out of turn",
	}
	if f > 0 && int(f) < len(texts) {
		return texts[f]
	}
	return fmt.Sprint("failure ", uint8(f))
}

// message is any of the protocol's messages. Each kind uses only some of the fields.
type message struct {
	kind        kind
	transaction uint16

	hashes, groups []uint8 // Negotiate's offers
	hash, group    uint8   // Challenge's choice
	hashSize       int
	sequence       uint32
	challenge      []byte // nil in a Reply that does not ask the controller to prove itself
	response       []byte // nil in the Success1 that answers one
	public         []byte // the Diffie-Hellman value
	failure        Failure
}

func (m message) encode() []byte {
	p := make([]byte, longHeader)
	le.PutUint16(p, uint16(m.kind))
	le.PutUint16(p[4:], m.transaction)
	switch m.kind {
	case kindNegotiate:
		descriptor := [descriptorSize]byte{protocolID, 0, uint8(len(m.hashes)), uint8(len(m.groups))}
		copy(descriptor[4:], m.hashes)
		copy(descriptor[4+maxOffers:], m.groups)
		p[7] = 1
		return append(p[:shortHeader], descriptor[:]...)
	case kindFailure1, kindFailure2:
		p[6], p[7] = 1, uint8(m.failure)
		return p[:shortHeader]
	case kindChallenge:
		p[8], p[9] = m.hash, m.group
		p = slices.Concat(p, m.challenge, m.public)
	case kindReply:
		p = slices.Concat(p, m.response, m.optional(p, m.challenge), m.public)
	case kindSuccess1:
		p = slices.Concat(p, m.optional(p, m.response))
	case kindSuccess2:
	}
	p[6] = uint8(m.hashSize)
	le.PutUint16(p[10:], uint16(len(m.public)))
	le.PutUint32(p[12:], m.sequence)
	return p
}

// optional flags a value as valid in its header, or returns the zeros that stand in for it.
func (m message) optional(header, value []byte) []byte {
	if value == nil {
		return make([]byte, m.hashSize)
	}
	header[8] = 1
	return value
}

// decode reads a message, which padding may follow. The result refers to p. Errors are Failures.
func decode(p []byte) (m message, err error) {
	if len(p) < shortHeader {
		return m, badPayload
	}
	switch m.kind, m.transaction = kind(le.Uint16(p)), le.Uint16(p[4:]); m.kind {
	case kindNegotiate:
		err = m.decodeOffers(p)
	case kindFailure1, kindFailure2:
		m.failure = Failure(p[7])
	case kindChallenge, kindReply, kindSuccess1:
		err = m.decodeValues(p)
	case kindSuccess2:
	default:
		err = badMessage
	}
	return m, err
}

func (m *message) decodeOffers(p []byte) error {
	size := int(p[7]) * descriptorSize
	switch {
	case p[6] != 0:
		return unusableChannel
	case len(p) < shortHeader+size:
		return badPayload
	}
	for descriptor := range slices.Chunk(p[shortHeader:][:size], descriptorSize) {
		if descriptor[0] != protocolID {
			continue
		}
		if max(descriptor[2], descriptor[3]) > maxOffers {
			return badPayload
		}
		m.hashes, m.groups = descriptor[4:][:descriptor[2]], descriptor[4+maxOffers:][:descriptor[3]]
		return nil
	}
	return unusableProtocol
}

func (m *message) decodeValues(p []byte) (err error) {
	if len(p) < longHeader {
		return badPayload
	}
	rest := p[longHeader:]
	take := func(size int) (value []byte) {
		if size > len(rest) {
			err = badPayload
			return nil
		}
		value, rest = rest[:size], rest[size:]
		return value
	}
	valid := p[8]&1 != 0
	switch m.hashSize = int(p[6]); m.kind {
	case kindChallenge:
		m.hash, m.group, m.challenge = p[8], p[9], take(m.hashSize)
	case kindReply:
		if m.response, m.challenge = take(m.hashSize), take(m.hashSize); !valid {
			m.challenge = nil
		}
	default:
		if valid {
			m.response = take(m.hashSize)
		}
		return err
	}
	m.sequence, m.public = le.Uint32(p[12:]), take(int(le.Uint16(p[10:])))
	return err
}
