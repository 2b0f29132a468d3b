// Package dhchap is NVMe's in-band authentication, DH-HMAC-CHAP (NVM Express Base Specification 2.0, section
// 8.13): its keys, its messages, and both sides of the exchange. It does no I/O.
package dhchap

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"slices"
	"strings"
)

var le = binary.LittleEndian

// hashes holds the hash functions by their identifiers.
var hashes = map[uint8]func() hash.Hash{1: sha256.New, 2: sha512.New384, 3: sha512.New}

// Key is a secret that a host and a subsystem share. It prints as nothing.
type Key struct {
	secret    []byte
	transform uint8 // the hash that binds it to an NQN, or 0
}

// Format implements fmt.Formatter.
func (Key) Format(f fmt.State, _ rune) { _, _ = fmt.Fprint(f, "(key)") }

// ParseKey reads the form DHHC-1:HASH:BASE64: and returns nil for no text. Its errors never quote the text.
func ParseKey(text string) (*Key, error) {
	if text = strings.TrimSpace(text); text == "" {
		return nil, nil
	}
	fields := strings.Split(strings.TrimSuffix(text, ":"), ":")
	if len(fields) != 3 || fields[0] != "DHHC-1" {
		return nil, errors.New("it is not of the form DHHC-1:00:BASE64: (nvme gen-dhchap-key makes one)")
	}
	transform := slices.Index([]string{"00", "01", "02", "03"}, fields[1])
	if transform < 0 {
		return nil, errors.New("its hash is not 00, 01, 02 or 03")
	}
	data, err := base64.StdEncoding.DecodeString(fields[2])
	size := len(data) - crc32.Size
	if err != nil || size != 32 && size != 48 && size != 64 {
		return nil, errors.New("it does not hold 32, 48 or 64 bytes in base64: copy it again")
	}
	if crc32.ChecksumIEEE(data[:size]) != le.Uint32(data[size:]) {
		return nil, errors.New("its checksum is wrong: copy it again")
	}
	return &Key{secret: data[:size], transform: uint8(transform)}, nil
}

// boundTo returns the HMAC key of the party with that NQN.
func (k *Key) boundTo(nqn string) []byte {
	if k.transform == 0 {
		return k.secret
	}
	return mac(hashes[k.transform], k.secret, []byte(nqn+"NVMe-over-Fabrics"))
}

func mac(h func() hash.Hash, key, message []byte) []byte {
	m := hmac.New(h, key)
	m.Write(message)
	return m.Sum(nil)
}
