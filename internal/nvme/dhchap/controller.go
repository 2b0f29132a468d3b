package dhchap

import (
	"bytes"
	"crypto/hmac"
	"errors"
	"fmt"
	"slices"
)

// preferredGroups puts the cheapest first, since a host pays for it on every queue, and the null group last.
// The exchange only hinders guessing at a key that is already random; it keys no encryption.
var preferredGroups = []uint8{1, 2, 3, 4, 5, nullGroup}

// Controller is a controller's side of the exchanges on one queue. The zero value awaits the first.
type Controller struct {
	exchange
	awaited   kind
	agreement agreement
	challenge []byte
	sequence  uint32
}

// Step takes a host's message, and may compute for milliseconds. The host must fetch the answer, if there is
// one; it has then proved itself if done is set. After an error the answer says why, and the queue must end.
// The parties count only when the message starts an exchange.
func (c *Controller) Step(parties Parties, data []byte) (answer []byte, done bool, err error) {
	m, err := decode(data)
	var out message
	switch {
	case err != nil:
	case m.kind == kindNegotiate:
		out, err = c.negotiate(parties, m)
	case m.kind == kindFailure2:
		*c = Controller{}
		return nil, false, fmt.Errorf("the host refused this server: %w", m.failure)
	case m.kind != c.awaited:
		err = badMessage
	case m.transaction != c.transaction:
		err = badPayload
	case m.kind == kindReply:
		out, err = c.verify(m)
		done = m.challenge == nil
	default:
		*c = Controller{}
		return nil, true, nil
	}
	if err != nil {
		*c, done, out = Controller{}, false, message{kind: kindFailure1}
		out.failure, _ = errors.AsType[Failure](err)
	}
	out.transaction = m.transaction
	return out.encode(), done, err
}

func (c *Controller) negotiate(parties Parties, m message) (message, error) {
	hash, haveHash := choose([]uint8{parties.HostKey.transform, 1, 2, 3}, slices.DeleteFunc(slices.Clone(m.hashes), func(id uint8) bool { return hashes[id] == nil }))
	group, haveGroup := choose(preferredGroups, m.groups)
	switch {
	case !haveHash:
		return message{}, unusableHash
	case !haveGroup:
		return message{}, unusableGroup
	}
	size := hashes[hash]().Size()
	*c = Controller{
		Parties: parties, transaction: m.transaction, hash: hashes[hash],
		awaited: kindReply, challenge: random(size), sequence: nextSequence(),
	}
	out := message{kind: kindChallenge, hash: hash, group: group, hashSize: size, sequence: c.sequence, challenge: c.challenge}
	c.agreement, out.public = newAgreement(group)
	return out, nil
}

func choose(preferred, offered []uint8) (uint8, bool) {
	for _, id := range preferred {
		if slices.Contains(offered, id) {
			return id, true
		}
	}
	return 0, false
}

func (c *Controller) verify(m message) (message, error) {
	var valid bool
	if c.secret, valid = c.agreement.secret(m.public); !valid || m.hashSize != len(c.challenge) || bytes.Equal(m.challenge, c.challenge) {
		return message{}, badPayload
	}
	if !hmac.Equal(m.response, c.hostProof(c.challenge, c.sequence)) {
		return message{}, WrongKey
	}
	// Some hosts confirm a one-way exchange too, so Success2 is welcome either way.
	c.awaited, c.agreement = kindSuccess2, agreement{}
	out := message{kind: kindSuccess1, hashSize: m.hashSize}
	if m.challenge != nil {
		if c.ControllerKey == nil {
			return message{}, fmt.Errorf("%w: the host asks for a controller key, and the volume has none", WrongKey)
		}
		out.response = c.controllerProof(m.challenge, m.sequence)
	}
	return out, nil
}
