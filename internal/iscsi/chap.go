package iscsi

import (
	"bytes"
	"crypto/md5"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"strings"
)

// The CHAP algorithms, as values of CHAP_A.
const (
	MD5    = "5"
	SHA256 = "7"
)

const maxChallenge = 1024

// Credentials is a CHAP name and its secret.
type Credentials struct{ User, Secret string }

// Challenge is one direction of a CHAP exchange (RFC 1994).
type Challenge struct {
	algorithm string
	id        uint8
	value     []byte
}

// NewChallenge makes a challenge, and adds it to the text to send.
func NewChallenge(algorithm string, out *Text) *Challenge {
	random := make([]byte, 1+sha256.Size)
	rand.Read(random)
	c := &Challenge{algorithm, random[0], random[1:]}
	if algorithm == MD5 {
		c.value = c.value[:md5.Size]
	}
	out.Add("CHAP_I", c.id)
	out.Add("CHAP_C", "0x"+hex.EncodeToString(c.value))
	return c
}

// ParseChallenge reads the peer's challenge.
func ParseChallenge(algorithm string, in Text) (*Challenge, error) {
	id, err := parseNumber(in.Get("CHAP_I"))
	value := parseBinary(in.Get("CHAP_C"))
	if err != nil || id > 255 || len(value) == 0 || len(value) > maxChallenge || algorithm != MD5 && algorithm != SHA256 {
		return nil, errors.New("the CHAP challenge is malformed")
	}
	return &Challenge{algorithm, uint8(id), value}, nil
}

// Reflects reports that the peer has sent our own challenge back, to have us answer it.
func (c *Challenge) Reflects(ours *Challenge) bool { return bytes.Equal(c.value, ours.value) }

// Answer adds the proof of knowing a secret to the text to send.
func (c *Challenge) Answer(as Credentials, out *Text) {
	out.Add("CHAP_N", as.User)
	out.Add("CHAP_R", "0x"+hex.EncodeToString(c.response(as.Secret)))
}

// AnsweredBy reports whether the peer's text proves that it has the credentials.
func (c *Challenge) AnsweredBy(who Credentials, in Text) bool {
	proven := subtle.ConstantTimeCompare(parseBinary(in.Get("CHAP_R")), c.response(who.Secret)) == 1
	return proven && in.Get("CHAP_N") == who.User
}

func (c *Challenge) response(secret string) []byte {
	digest := sha256.New()
	if c.algorithm == MD5 {
		digest = md5.New()
	}
	digest.Write(append(append([]byte{c.id}, secret...), c.value...))
	return digest.Sum(nil)
}

// parseBinary reads a hexadecimal or base64 value. It returns nil for anything else.
func parseBinary(text string) []byte {
	var value []byte
	var err error
	switch digits := text[min(2, len(text)):]; strings.ToLower(text[:len(text)-len(digits)]) {
	case "0x":
		value, err = hex.DecodeString(strings.Repeat("0", len(digits)%2) + digits)
	case "0b":
		value, err = base64.StdEncoding.DecodeString(digits)
	}
	if err != nil {
		return nil
	}
	return value
}
