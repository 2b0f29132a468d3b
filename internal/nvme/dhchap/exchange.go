package dhchap

import (
	"hash"
	"math/rand/v2"
	"sync/atomic"
)

// Parties is who authenticates to whom. Without a ControllerKey, only the host can prove itself.
type Parties struct {
	HostNQN, SubsystemNQN  string
	HostKey, ControllerKey *Key
}

// exchange is what both sides compute their proofs from.
type exchange struct {
	Parties
	transaction uint16
	hash        func() hash.Hash
	secret      []byte // of Diffie-Hellman; nil for the null group
}

func (e *exchange) hostProof(challenge []byte, sequence uint32) []byte {
	return e.proof(e.HostKey, "HostHost", e.HostNQN, e.SubsystemNQN, challenge, sequence)
}

func (e *exchange) controllerProof(challenge []byte, sequence uint32) []byte {
	return e.proof(e.ControllerKey, "Controller", e.SubsystemNQN, e.HostNQN, challenge, sequence)
}

func (e *exchange) proof(key *Key, role, prover, verifier string, challenge []byte, sequence uint32) []byte {
	if e.secret != nil {
		digest := e.hash()
		digest.Write(e.secret)
		challenge = mac(e.hash, digest.Sum(nil), challenge)
	}
	text := le.AppendUint16(le.AppendUint32(append([]byte{}, challenge...), sequence), e.transaction)
	const noSecureChannel = "\x00"
	return mac(e.hash, key.boundTo(prover), append(text, noSecureChannel+role+prover+"\x00"+verifier...))
}

var (
	firstSequence = rand.Uint32()
	sequences     atomic.Uint32
)

// nextSequence counts up from a random start, and skips 0.
func nextSequence() uint32 {
	for {
		if n := firstSequence + sequences.Add(1); n != 0 {
			return n
		}
	}
}
