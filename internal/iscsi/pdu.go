// Package iscsi has what iSCSI's target and initiator share (RFC 7143): PDUs, text keys, CHAP, and their
// framing on TCP and, as iSER (RFC 7145), on RDMA.
package iscsi

import (
	"encoding/binary"
	"fmt"
)

var be = binary.BigEndian

// HeaderSize is the length of a basic header segment.
const HeaderSize = 48

// Opcodes of the initiator, and from OpNopIn on of the target.
const (
	OpNopOut   = 0x00
	OpCommand  = 0x01
	OpFunction = 0x02
	OpLogin    = 0x03
	OpText     = 0x04
	OpDataOut  = 0x05
	OpLogout   = 0x06
	OpSNACK    = 0x10

	OpNopIn            = 0x20
	OpResponse         = 0x21
	OpFunctionResponse = 0x22
	OpLoginResponse    = 0x23
	OpTextResponse     = 0x24
	OpDataIn           = 0x25
	OpLogoutResponse   = 0x26
	OpR2T              = 0x31
	OpAsync            = 0x32
	OpReject           = 0x3f

	// Immediate, with an opcode, takes a request out of the command numbering.
	Immediate = 0x40
)

// Bits of a header's second byte.
const (
	FlagFinal     = 0x80
	FlagTransit   = 0x80 // of a login
	FlagContinue  = 0x40 // of a login or text
	FlagRead      = 0x40
	FlagWrite     = 0x20
	FlagOverflow  = 0x04
	FlagUnderflow = 0x02
	FlagStatus    = 0x01 // of Data-In
	FlagSimple    = 0x01 // a command's task attribute
)

// The stages of a login.
const (
	StageSecurity    = 0
	StageOperational = 1
	StageFullFeature = 3
)

// NoTag is the reserved task or transfer tag.
const NoTag = 0xffffffff

// Field is the offset of a 32-bit field in a header. Those that share one belong to different PDUs.
type Field int

// The fields.
const (
	TaskTag       Field = 16
	TransferTag   Field = 20
	Expected      Field = 20
	ReferencedTag Field = 20
	CmdSN         Field = 24
	StatSN        Field = 24
	ExpStatSN     Field = 28
	ExpCmdSN      Field = 28
	MaxCmdSN      Field = 32
	DataSN        Field = 36 // also R2TSN and ExpDataSN
	Offset        Field = 40
	Residual      Field = 44
	Desired       Field = 44
)

// Header is a basic header segment.
type Header [HeaderSize]byte

// Reset makes h a new header.
func (h *Header) Reset(opcode, flags uint8, tag uint32) {
	*h = Header{opcode, flags}
	h.Set(TaskTag, tag)
}

// Opcode returns the kind of PDU.
func (h *Header) Opcode() uint8 { return h[0] & 0x3f }

// IsImmediate reports whether a request is outside the command numbering.
func (h *Header) IsImmediate() bool { return h[0]&Immediate != 0 }

// Has reports whether any of the flags is set.
func (h *Header) Has(flags uint8) bool { return h[1]&flags != 0 }

// Get returns a field.
func (h *Header) Get(f Field) uint32 { return be.Uint32(h[f:]) }

// Set changes a field.
func (h *Header) Set(f Field, value uint32) { be.PutUint32(h[f:], value) }

// LUN returns the logical unit, or a login's ISID and TSIH.
func (h *Header) LUN() uint64 { return be.Uint64(h[8:]) }

// SetLUN changes what LUN returns.
func (h *Header) SetLUN(lun uint64) { be.PutUint64(h[8:], lun) }

// CDB returns a command's descriptor block.
func (h *Header) CDB() *[16]byte { return (*[16]byte)(h[32:]) }

// Stages returns a login's current and next stage.
func (h *Header) Stages() (current, next uint8) { return h[1] >> 2 & 3, h[1] & 3 }

// DataLength returns the length of the data segment, without padding.
func (h *Header) DataLength() int { return int(be.Uint32(h[4:]) & 0xffffff) }

func (h *Header) setDataLength(n int) { be.PutUint32(h[4:], uint32(n)) }

// extraLength returns the length of the additional header segments.
func (h *Header) extraLength() int { return 4 * int(h[4]) }

// Before compares sequence numbers, which wrap around.
func Before(a, b uint32) bool { return int32(a-b) < 0 }

// LoginStatus is a login response's status class and detail.
type LoginStatus uint16

// The ways in which a login can fail.
const (
	LoginInitiatorError   LoginStatus = 0x0200
	LoginUnauthenticated  LoginStatus = 0x0201
	LoginUnauthorized     LoginStatus = 0x0202
	LoginNotFound         LoginStatus = 0x0203
	LoginBadVersion       LoginStatus = 0x0205
	LoginMissingParameter LoginStatus = 0x0207
	LoginBadSessionType   LoginStatus = 0x0209
	LoginNoSession        LoginStatus = 0x020a
	LoginInvalidRequest   LoginStatus = 0x020b
	LoginUnavailable      LoginStatus = 0x0301
)

func (s LoginStatus) Error() string { return fmt.Sprintf("iSCSI login status %#04x", uint16(s)) }

// LoginStatus returns a login response's status.
func (h *Header) LoginStatus() LoginStatus { return LoginStatus(be.Uint16(h[36:])) }

// SetLoginStatus changes what LoginStatus returns.
func (h *Header) SetLoginStatus(s LoginStatus) { be.PutUint16(h[36:], uint16(s)) }
