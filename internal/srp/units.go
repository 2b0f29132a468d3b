package srp

import (
	"errors"

	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
)

// Sizes of information units, without what follows them.
const (
	CommonSize   = 16 // the type and the tag
	CommandSize  = 48 // also of a task management function
	ResponseSize = 36
	// ImmediateOffset is where Linux puts a command's immediate data.
	ImmediateOffset = 68

	descriptorSize = 16
	indirectSize   = descriptorSize + 4
)

const (
	formatNone = iota
	formatDirect
	formatIndirect
	formatImmediate
)

// Task attributes.
const (
	HeadOfQueue = 1
	Ordered     = 2
)

// The ways in which a command can be beyond use.
var (
	ErrMalformed   = errors.New("SRP: a malformed information unit")
	ErrUnsupported = errors.New("SRP: a command with data in both directions, or whose descriptors are not all in it")
)

// Tag returns the tag of any unit of at least CommonSize bytes.
func Tag(unit []byte) uint64 { return be.Uint64(unit[8:]) }

// Credits returns what a target's unit of at least CommonSize bytes adds to the initiator's credits.
func Credits(unit []byte) int32 { return int32(be.Uint32(unit[4:])) }

// AppendCommon appends a unit that is only a type and a tag.
func AppendCommon(to []byte, kind uint8, tag uint64) []byte {
	return be.AppendUint64(append(to, kind, 0, 0, 0, 0, 0, 0, 0), tag)
}

// Command is an SRP_CMD.
type Command struct {
	Tag       uint64
	LUN       scsi.LUN
	Attribute uint8
	CDB       scsi.CDB
	Outbound  bool
	Length    uint32
	// Its data is either in the initiator's Memory, or Immediate.
	Memory    []rdma.Remote
	Immediate []byte
}

// Parse reads a command, appending to c.Memory[:0]. The offset of immediate data is the login's, or 0 for
// none. After ErrUnsupported the fields up to CDB are set.
func (c *Command) Parse(unit []byte, immediateOffset int) error {
	if len(unit) < CommandSize || len(unit) < CommandSize+int(unit[31]&^3) {
		return ErrMalformed
	}
	c.Tag, c.LUN, c.Attribute, c.CDB = Tag(unit), scsi.LUN(be.Uint64(unit[20:])), unit[29]&7, scsi.CDB(unit[32:])
	c.Outbound, c.Length, c.Memory, c.Immediate = unit[5]>>4 != formatNone, 0, c.Memory[:0], nil
	format, count, rest := unit[5]&0xf, int(unit[7]), unit[CommandSize+int(unit[31]&^3):]
	if c.Outbound {
		if format != formatNone {
			return ErrUnsupported
		}
		format, count = unit[5]>>4, int(unit[6])
	}
	switch {
	case format == formatNone:
	case format == formatDirect && len(rest) >= descriptorSize:
		c.Memory = append(c.Memory, parseDescriptor(rest))
		c.Length = c.Memory[0].Length
	case format == formatIndirect && len(rest) >= indirectSize+count*descriptorSize:
		return c.parseTable(rest, count)
	case format == formatImmediate && c.Outbound && len(rest) >= 4 && immediateOffset >= len(unit)-len(rest)+4 &&
		int64(be.Uint32(rest)) <= int64(len(unit)-immediateOffset):
		c.Length = be.Uint32(rest)
		c.Immediate = unit[immediateOffset:][:c.Length]
	default:
		return ErrMalformed
	}
	return nil
}

func (c *Command) parseTable(indirect []byte, count int) error {
	switch size := int64(parseDescriptor(indirect).Length); {
	case size%descriptorSize != 0 || size < int64(count*descriptorSize):
		return ErrMalformed
	case size > int64(count*descriptorSize):
		return ErrUnsupported
	}
	total := uint64(0)
	for i := range count {
		c.Memory = append(c.Memory, parseDescriptor(indirect[indirectSize+i*descriptorSize:]))
		total += uint64(c.Memory[i].Length)
	}
	if c.Length = be.Uint32(indirect[descriptorSize:]); total != uint64(c.Length) {
		return ErrMalformed
	}
	return nil
}

func parseDescriptor(d []byte) rdma.Remote {
	return rdma.Remote{Address: be.Uint64(d), Key: be.Uint32(d[8:]), Length: be.Uint32(d[12:])}
}

// Append appends a command with at most one descriptor. Immediate data, at ImmediateOffset, is the caller's to add.
func (c *Command) Append(to []byte) []byte {
	var unit [ImmediateOffset]byte
	unit[0], unit[29] = TypeCommand, c.Attribute
	be.PutUint64(unit[8:], c.Tag)
	be.PutUint64(unit[20:], uint64(c.LUN))
	copy(unit[32:], c.CDB[:])
	size := CommandSize
	if len(c.Immediate) > 0 {
		unit[5], size = formatImmediate, ImmediateOffset
		be.PutUint32(unit[CommandSize:], uint32(len(c.Immediate)))
	} else if len(c.Memory) > 0 {
		unit[5], size = formatDirect, CommandSize+descriptorSize
		be.PutUint64(unit[CommandSize:], c.Memory[0].Address)
		be.PutUint32(unit[CommandSize+8:], c.Memory[0].Key)
		be.PutUint32(unit[CommandSize+12:], c.Memory[0].Length)
	}
	if c.Outbound {
		unit[5] <<= 4
	}
	return append(to, unit[:size]...)
}

// Function is an SRP_TSK_MGMT.
type Function struct {
	Tag, Task uint64
	LUN       scsi.LUN
	Code      uint8
}

// ParseFunction reads a task management function.
func ParseFunction(unit []byte) (Function, error) {
	if len(unit) < CommandSize {
		return Function{}, ErrMalformed
	}
	return Function{Tag: Tag(unit), Task: be.Uint64(unit[32:]), LUN: scsi.LUN(be.Uint64(unit[20:])), Code: unit[30]}, nil
}

// Flags of a response. Those for data-in are the ones for data-out, shifted by inboundShift.
const (
	flagCode      = 0x01
	flagSense     = 0x02
	flagOverflow  = 0x04
	flagUnderflow = 0x08
	inboundShift  = 2
)

// Response is an SRP_RSP.
type Response struct {
	Tag      uint64
	Credits  int32
	Status   uint8
	Outbound bool  // the direction of the residual
	Residual int64 // negative for an overflow
	Sense    []byte
	// Code is the outcome of a task management function, or says that a command was not understood.
	Code    uint8
	HasCode bool
}

// Append appends the response.
func (r *Response) Append(to []byte) []byte {
	var unit [ResponseSize + 4]byte
	unit[0], unit[19] = TypeResponse, r.Status
	be.PutUint32(unit[4:], uint32(r.Credits))
	be.PutUint64(unit[8:], r.Tag)
	if r.Residual != 0 {
		flag, at := uint8(flagUnderflow), 20
		if r.Residual < 0 {
			flag = flagOverflow
		}
		if !r.Outbound {
			flag, at = flag<<inboundShift, 24
		}
		unit[18] = flag
		be.PutUint32(unit[at:], uint32(max(r.Residual, -r.Residual)))
	}
	if len(r.Sense) > 0 {
		unit[18] |= flagSense
		be.PutUint32(unit[28:], uint32(len(r.Sense)))
	}
	size := ResponseSize
	if r.HasCode {
		unit[18], unit[35], unit[39], size = unit[18]|flagCode, 4, r.Code, len(unit)
	}
	return append(append(to, unit[:size]...), r.Sense...)
}

// Parse reads a response.
func (r *Response) Parse(unit []byte) error {
	if len(unit) < ResponseSize {
		return ErrMalformed
	}
	*r = Response{Tag: Tag(unit), Credits: Credits(unit), Status: unit[19]}
	flags, rest := unit[18], unit[ResponseSize:]
	switch out, in := int64(be.Uint32(unit[20:])), int64(be.Uint32(unit[24:])); {
	case flags&flagOverflow != 0:
		r.Outbound, r.Residual = true, -out
	case flags&flagUnderflow != 0:
		r.Outbound, r.Residual = true, out
	case flags&(flagOverflow<<inboundShift) != 0:
		r.Residual = -in
	case flags&(flagUnderflow<<inboundShift) != 0:
		r.Residual = in
	}
	if size := int64(be.Uint32(unit[32:])); flags&flagCode != 0 {
		if size < 4 || size > int64(len(rest)) {
			return ErrMalformed
		}
		r.Code, r.HasCode, rest = rest[3], true, rest[size:]
	}
	if flags&flagSense != 0 {
		r.Sense = rest[:min(int64(be.Uint32(unit[28:])), int64(len(rest)))]
	}
	return nil
}
