// Package nvme is the wire format of NVMe over Fabrics: NVM Express Base Specification 2.0, the NVM command
// set, and the RDMA and TCP transports. It does no I/O. Everything is little-endian.
package nvme

import "encoding/binary"

var le = binary.LittleEndian

// Sizes on the wire.
const (
	CommandSize    = 64
	CompletionSize = 16
	IdentifySize   = 4096
	// AllNamespaces is the broadcast namespace id.
	AllNamespaces = 0xffffffff
)

// Admin opcodes. The low two bits of any opcode give the direction of its data.
const (
	OpGetLogPage  = 0x02
	OpIdentify    = 0x06
	OpAbort       = 0x08
	OpSetFeatures = 0x09
	OpGetFeatures = 0x0a
	OpAsyncEvent  = 0x0c
	OpKeepAlive   = 0x18
	OpFabrics     = 0x7f
	// OpFence is Millrace's own: it ends the same host's controller whose id is in dword 10.
	OpFence = 0xc0
)

// I/O opcodes.
const (
	OpFlush               = 0x00
	OpWrite               = 0x01
	OpRead                = 0x02
	OpCompare             = 0x05
	OpWriteZeroes         = 0x08
	OpDatasetManagement   = 0x09
	OpReservationRegister = 0x0d
	OpReservationReport   = 0x0e
	OpReservationAcquire  = 0x11
	OpReservationRelease  = 0x15
)

// Fabrics command types.
const (
	FabricsPropertySet = 0x00
	FabricsConnect     = 0x01
	FabricsPropertyGet = 0x04
	FabricsAuthSend    = 0x05
	FabricsAuthReceive = 0x06
)

// Bits of a command's flags.
const (
	FuseFirst  = 0x01
	FuseSecond = 0x02
	fuseMask   = 0x03
	usesSGL    = 0x40
)

// Bits of I/O commands.
const (
	BitFUA           = 1 << 30 // dword 12
	BitDeallocate    = 1 << 25 // dword 12 of Write Zeroes
	BitDSMDeallocate = 1 << 2  // dword 11
	DSMRangeSize     = 16
	MaxBlocks        = 1 << 16
)

// SGL descriptor identifiers.
const (
	SGLInCapsule       = 0x01
	SGLKeyed           = 0x40
	SGLKeyedInvalidate = 0x4f
	SGLTransport       = 0x5a
)

// Command is a submission queue entry.
type Command [CommandSize]byte

// NewCommand returns a command with no data and no id.
func NewCommand(opcode uint8, namespace uint32) (c Command) {
	c[0], c[1] = opcode, usesSGL
	le.PutUint32(c[4:], namespace)
	return c
}

// Opcode returns the operation.
func (c *Command) Opcode() uint8 { return c[0] }

// Fuse returns FuseFirst, FuseSecond, both (which is reserved) or 0.
func (c *Command) Fuse() uint8 { return c[1] & fuseMask }

// SetFuse marks the command as one half of a pair.
func (c *Command) SetFuse(half uint8) { c[1] |= half }

// UsesSGL reports whether the data pointer is an SGL, as fabrics demand.
func (c *Command) UsesSGL() bool { return c[1]>>6 == 1 || c[1]>>6 == 2 }

// ID returns the command identifier.
func (c *Command) ID() uint16 { return le.Uint16(c[2:]) }

// SetID sets the command identifier.
func (c *Command) SetID(id uint16) { le.PutUint16(c[2:], id) }

// Namespace returns the namespace id.
func (c *Command) Namespace() uint32 { return le.Uint32(c[4:]) }

// FabricsType returns the type of an OpFabrics command, which sits where the namespace id would.
func (c *Command) FabricsType() uint8 { return c[4] }

// Dword returns command dword n.
func (c *Command) Dword(n int) uint32 { return le.Uint32(c[4*n:]) }

// SetDword sets command dword n.
func (c *Command) SetDword(n int, value uint32) { le.PutUint32(c[4*n:], value) }

// Qword returns dwords n and n+1.
func (c *Command) Qword(n int) uint64 { return le.Uint64(c[4*n:]) }

// SetQword sets dwords n and n+1.
func (c *Command) SetQword(n int, value uint64) { le.PutUint64(c[4*n:], value) }

// Blocks returns the range of a read, write, compare or zeroing.
func (c *Command) Blocks() (first, count uint64) { return c.Qword(10), uint64(le.Uint16(c[48:])) + 1 }

// SetBlocks sets the range, of 1 to MaxBlocks blocks, and the other bits of dword 12.
func (c *Command) SetBlocks(first, count uint64, bits uint32) {
	c.SetQword(10, first)
	c.SetDword(12, uint32(count-1)|bits)
}

// SendsData reports whether data goes from the host to the controller.
func (c *Command) SendsData() bool {
	if c.Opcode() == OpFabrics {
		return c.FabricsType()&1 != 0
	}
	return c.Opcode()&1 != 0
}

// SGL is a command's one data descriptor.
type SGL struct {
	Address uint64 // or the offset into the capsule's data
	Length  uint32
	Key     uint32
	Type    uint8
}

// SGL returns the data descriptor.
func (c *Command) SGL() SGL {
	s := SGL{Address: le.Uint64(c[24:]), Length: le.Uint32(c[32:]), Type: c[39]}
	if s.Type&0xf0 == SGLKeyed {
		s.Length, s.Key = s.Length&0xffffff, le.Uint32(c[35:])
	}
	return s
}

// SetSGL sets the data descriptor. Its length is below 16 MiB.
func (c *Command) SetSGL(s SGL) {
	le.PutUint64(c[24:], s.Address)
	le.PutUint64(c[32:], uint64(s.Length)|uint64(s.Key)<<24|uint64(s.Type)<<56)
}

// Completion is a completion queue entry.
type Completion struct {
	Result          uint64
	Head, Queue, ID uint16
	Status          Status
}

// Encode writes CompletionSize bytes.
func (c *Completion) Encode(p []byte) {
	le.PutUint64(p, c.Result)
	le.PutUint64(p[8:], uint64(c.Head)|uint64(c.Queue)<<16|uint64(c.ID)<<32|uint64(c.Status)<<49)
}

// DecodeCompletion reads CompletionSize bytes.
func DecodeCompletion(p []byte) Completion {
	rest := le.Uint64(p[8:])
	return Completion{le.Uint64(p), uint16(rest), uint16(rest >> 16), uint16(rest >> 32), Status(rest >> 49)}
}

// PutRange writes one range of a Dataset Management command.
func PutRange(p []byte, first uint64, count uint32) {
	le.PutUint64(p, uint64(count)<<32)
	le.PutUint64(p[8:], first)
}

// Range reads one range of a Dataset Management command.
func Range(p []byte) (first, count uint64) { return le.Uint64(p[8:]), uint64(le.Uint32(p[4:])) }
