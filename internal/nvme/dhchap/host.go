package dhchap

import (
	"crypto/hmac"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// Channel carries a host's messages on one queue.
type Channel interface {
	Send(message []byte) error
	Receive() ([]byte, error)
}

// Authenticate proves the host, and with a controller key makes the controller prove itself. An error is
// the channel's, or wraps a Failure.
func Authenticate(channel Channel, parties Parties) error {
	return newHost(channel, parties).run(slices.Sorted(maps.Keys(hashes)), preferredGroups)
}

type host struct {
	exchange
	channel Channel
}

func newHost(channel Channel, parties Parties) *host {
	return &host{exchange{Parties: parties, transaction: uint16(nextSequence())}, channel}
}

func (h *host) run(hashIDs, groupIDs []uint8) error {
	challenge, err := h.ask(message{kind: kindNegotiate, hashes: hashIDs, groups: groupIDs}, kindChallenge)
	switch {
	case err != nil:
		return err
	case !slices.Contains(hashIDs, challenge.hash) || hashes[challenge.hash]().Size() != challenge.hashSize:
		return h.refuse(unusableHash)
	case !slices.Contains(groupIDs, challenge.group):
		return h.refuse(unusableGroup)
	}
	agreement, public := newAgreement(challenge.group)
	secret, valid := agreement.secret(challenge.public)
	if !valid {
		return h.refuse(badPayload)
	}
	h.hash, h.secret = hashes[challenge.hash], secret
	reply := message{kind: kindReply, hashSize: challenge.hashSize, public: public, response: h.hostProof(challenge.challenge, challenge.sequence)}
	if h.ControllerKey != nil {
		reply.challenge, reply.sequence = random(challenge.hashSize), nextSequence()
	}
	success, err := h.ask(reply, kindSuccess1)
	switch {
	case err != nil || h.ControllerKey == nil:
		return err
	case !hmac.Equal(success.response, h.controllerProof(reply.challenge, reply.sequence)):
		return h.refuse(WrongKey)
	}
	return h.send(message{kind: kindSuccess2})
}

func (h *host) send(m message) error {
	m.transaction = h.transaction
	return h.channel.Send(m.encode())
}

func (h *host) ask(question message, wanted kind) (answer message, err error) {
	if err := h.send(question); err != nil {
		return answer, err
	}
	data, err := h.channel.Receive()
	if err != nil {
		return answer, err
	}
	answer, err = decode(data)
	switch failure, malformed := errors.AsType[Failure](err); {
	case malformed:
		return answer, h.refuse(failure)
	case answer.kind == kindFailure1:
		return answer, fmt.Errorf("the server refused this host: %w", answer.failure)
	case answer.kind != wanted:
		return answer, h.refuse(badMessage)
	case answer.transaction != h.transaction:
		return answer, h.refuse(badPayload)
	}
	return answer, nil
}

func (h *host) refuse(failure Failure) error {
	_ = h.send(message{kind: kindFailure2, failure: failure}) // only a courtesy
	return fmt.Errorf("the server did not prove itself: %w", failure)
}
