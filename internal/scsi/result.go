package scsi

import "fmt"

// Result is a command's outcome: from the highest byte down its status, sense key, ASC and ASCQ.
type Result uint32

// Outcomes without sense data.
const (
	Good                Result = 0
	CheckCondition      Result = 0x02 << 24
	Busy                Result = 0x08 << 24
	ReservationConflict Result = 0x18 << 24
	TaskSetFull         Result = 0x28 << 24
	TaskAborted         Result = 0x40 << 24
)

// The classes of CheckCondition, by sense key.
const (
	Recovered      = CheckCondition | 0x1<<16
	MediumError    = CheckCondition | 0x3<<16
	HardwareError  = CheckCondition | 0x4<<16
	IllegalRequest = CheckCondition | 0x5<<16
	UnitAttention  = CheckCondition | 0x6<<16
	DataProtect    = CheckCondition | 0x7<<16
	CopyAborted    = CheckCondition | 0xa<<16
	AbortedCommand = CheckCondition | 0xb<<16
	Miscompare     = CheckCondition | 0xe<<16
)

// Outcomes with additional sense codes.
const (
	WriteError            = MediumError | 0x0c00
	ReadError             = MediumError | 0x1100
	InternalFailure       = HardwareError | 0x4400
	InvalidCommandUnit    = IllegalRequest | 0x0e03
	ParameterListLength   = IllegalRequest | 0x1a00
	InvalidOpcode         = IllegalRequest | 0x2000
	OutOfRange            = IllegalRequest | 0x2100
	InvalidField          = IllegalRequest | 0x2400
	NoSuchLUN             = IllegalRequest | 0x2500
	InvalidParameter      = IllegalRequest | 0x2600
	InvalidRelease        = IllegalRequest | 0x2604
	TooManyCopyTargets    = IllegalRequest | 0x2606
	UnsupportedCopyTarget = IllegalRequest | 0x2607
	TooManySegments       = IllegalRequest | 0x2608
	UnsupportedSegment    = IllegalRequest | 0x2609
	CannotSave            = IllegalRequest | 0x3900
	TooManyRegistrations  = IllegalRequest | 0x5504
	UnitWasReset          = UnitAttention | 0x2903
	NexusWasLost          = UnitAttention | 0x2907
	ReservationPreempted  = UnitAttention | 0x2a03
	ReservationReleased   = UnitAttention | 0x2a04
	RegistrationPreempted = UnitAttention | 0x2a05
	CapacityChanged       = UnitAttention | 0x2a09
	LUNsChanged           = UnitAttention | 0x3f0e
	WriteProtected        = DataProtect | 0x2700
	NoSpace               = DataProtect | 0x2707
	CopyTargetUnreachable = CopyAborted | 0x0804
	DataDamaged           = AbortedCommand | 0x4705
	DataDiffers           = Miscompare | 0x1d00
)

// SenseSize is the length of fixed-format sense data.
const SenseSize = 18

// Status returns the status byte.
func (r Result) Status() uint8 { return uint8(r >> 24) }

// Class returns r without its additional sense code.
func (r Result) Class() Result { return r &^ 0xffff }

// ASC returns the additional sense code, without its qualifier.
func (r Result) ASC() uint8 { return uint8(r >> 8) }

func (r Result) Error() string {
	if r.Status() != CheckCondition.Status() {
		return fmt.Sprintf("SCSI status %#02x", r.Status())
	}
	return fmt.Sprintf("SCSI sense key %#x, code %02x/%02x", uint8(r>>16), r.ASC(), uint8(r))
}

// AppendSense appends r in the fixed format. The information is the offset of a miscompare.
func (r Result) AppendSense(to []byte, information uint32) []byte {
	sense := [SenseSize]byte{0: 0x70, 2: uint8(r >> 16), 7: SenseSize - 8, 12: r.ASC(), 13: uint8(r)}
	if r == DataDiffers {
		sense[0] |= 0x80
		be.PutUint32(sense[3:], information)
	}
	return append(to, sense[:]...)
}

// ParseResult reads sense data of either format, as far as it goes.
func ParseResult(status uint8, sense []byte) Result {
	r := Result(status) << 24
	if r != CheckCondition {
		return r
	}
	var s [SenseSize]byte
	switch copy(s[:], sense); s[0] & 0x7f {
	case 0x70, 0x71:
		r |= Result(s[2]&0xf)<<16 | Result(be.Uint16(s[12:]))
	case 0x72, 0x73:
		r |= Result(s[1]&0xf)<<16 | Result(be.Uint16(s[2:]))
	}
	return r
}
