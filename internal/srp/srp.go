// Package srp has the information units of the SCSI RDMA Protocol, with the login in the form that Linux
// sends through the RDMA connection manager. It does no I/O.
package srp

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	"github.com/google/uuid"
)

var be = binary.BigEndian

// The types of information unit.
const (
	TypeLogin          = 0x00
	TypeFunction       = 0x01
	TypeCommand        = 0x02
	TypeLogout         = 0x03
	TypeCreditResponse = 0x41
	TypeEventResponse  = 0x42
	TypeTargetLogout   = 0x80
	TypeCreditRequest  = 0x81
	TypeEventRequest   = 0x82
	TypeAccept         = 0xc0
	TypeResponse       = 0xc1
	TypeReject         = 0xc2
)

// Flags of a login and of its acceptance.
const (
	FlagMultiChannel = 0x01
	FlagImmediate    = 0x80
)

// Formats says that direct and indirect descriptors are needed, or supported.
const Formats = 1<<formatDirect | 1<<formatIndirect

// PortID names an initiator or target port. Linux calls a target's halves id_ext and ioc_guid.
type PortID [16]byte

func (p PortID) String() string { return hex.EncodeToString(p[:]) }

// portSpace is the namespace of derived port identifiers. Hosts store them, so it never changes.
var portSpace = uuid.MustParse("6d696c6c-7261-4365-8000-000000000002")

// ParsePortID reads 32 hexadecimal digits.
func ParsePortID(text string) (PortID, bool) {
	id, err := hex.DecodeString(text)
	if err != nil || len(id) != len(PortID{}) {
		return PortID{}, false
	}
	return PortID(id), true
}

// PortOf returns the target port that a name stands for: its digits, or else one derived from the name
// alone, since there is no discovery.
func PortOf(name string) PortID {
	if id, ok := ParsePortID(name); ok {
		return id
	}
	return PortID(uuid.NewSHA1(portSpace, []byte(strings.ToLower(name))))
}

// Login asks for a channel.
type Login struct {
	Tag               uint64
	Formats           uint16
	Flags, Type       uint8
	MaxRequest        uint32
	Initiator, Target PortID
	ImmediateOffset   uint16
	_                 [6]byte
}

// Accept grants a channel.
type Accept struct {
	Type                    uint8
	_                       [3]byte
	Credits                 int32
	Tag                     uint64
	MaxRequest, MaxResponse uint32
	Formats                 uint16
	Flags                   uint8
	_                       [25]byte
}

// Reject refuses a channel.
type Reject struct {
	Type    uint8
	_       [3]byte
	Reason  Reason
	Tag     uint64
	_       [8]byte
	Formats uint16
	_       [6]byte
}

// Reason says why a login was refused.
type Reason uint32

// The reasons. Linux gives ReasonChannelLimit to an initiator that it does not allow.
const (
	ReasonUnspecified Reason = 0x10000 + iota
	ReasonResources
	ReasonRequestTooLong
	ReasonNoSuchPort
	ReasonFormats
	ReasonMultiChannel
	ReasonChannelLimit
)

func (r Reason) Error() string { return fmt.Sprintf("SRP login reject reason %#x", uint32(r)) }

// Marshal encodes a Login, Accept or Reject.
func Marshal[T Login | Accept | Reject](unit T) []byte {
	data, _ := binary.Append(nil, be, unit) // fixed-size types always encode
	return data
}

// Unmarshal decodes a Login, Accept or Reject, which may have bytes behind it.
func Unmarshal[T Login | Accept | Reject](data []byte) (unit T, err error) {
	if _, err = binary.Decode(data, be, &unit); err != nil {
		err = errors.New("the SRP login data is too short")
	}
	return unit, err
}
