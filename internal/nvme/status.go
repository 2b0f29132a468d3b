package nvme

import "fmt"

// Status is a completion's status field without its phase bit: the code, its type above it, and flags.
type Status uint16

// DoNotRetry says that the same command would fail again.
const DoNotRetry Status = 0x4000

// Status codes, with their type.
const (
	Success             Status = 0x000
	InvalidOpcode       Status = 0x001
	InvalidField        Status = 0x002
	DataTransferError   Status = 0x004
	InternalError       Status = 0x006
	AbortRequested      Status = 0x007
	AbortedQueueDeleted Status = 0x008
	FusedFailed         Status = 0x009
	FusedMissing        Status = 0x00a
	InvalidNamespace    Status = 0x00b
	SequenceError       Status = 0x00c
	InvalidDataLength   Status = 0x00f
	InvalidSGLType      Status = 0x011
	InvalidSGLOffset    Status = 0x016
	AtomicUnitExceeded  Status = 0x014
	WriteProtected      Status = 0x020
	Interrupted         Status = 0x021
	TransientError      Status = 0x022
	OutOfRange          Status = 0x080
	CapacityExceeded    Status = 0x081
	NamespaceNotReady   Status = 0x082
	ReservationConflict Status = 0x083
	TooManyEvents       Status = 0x105
	InvalidLogPage      Status = 0x109
	NotSaveable         Status = 0x10d
	NotChangeable       Status = 0x10e
	ConnectFormat       Status = 0x180
	ControllerBusy      Status = 0x181
	ConnectInvalid      Status = 0x182
	ConnectInvalidHost  Status = 0x184
	AuthRequired        Status = 0x191
	WriteFault          Status = 0x280
	ReadError           Status = 0x281
	CompareFailure      Status = 0x285
)

var statusText = map[Status]string{
	InvalidOpcode: "unknown command", InvalidField: "invalid field", DataTransferError: "data transfer error",
	InternalError: "internal error", AbortRequested: "aborted", InvalidNamespace: "no such namespace",
	SequenceError: "command out of sequence", WriteProtected: "write protected", OutOfRange: "block out of range",
	CapacityExceeded: "capacity exceeded", ReservationConflict: "reservation conflict", WriteFault: "write fault",
	ReadError: "read error", CompareFailure: "compare failure", ControllerBusy: "controller busy",
	ConnectInvalid: "invalid connect parameter", ConnectInvalidHost: "host not allowed", AuthRequired: "authentication required",
}

// Code strips the flags.
func (s Status) Code() Status { return s & 0x7ff }

// IsPathError reports a failure that another controller, or a new one, may not have.
func (s Status) IsPathError() bool {
	code := s.Code()
	return s&DoNotRetry == 0 && (code>>8 == 3 || code == AbortedQueueDeleted || code == Interrupted || code == TransientError || code == NamespaceNotReady)
}

func (s Status) Error() string {
	if text, ok := statusText[s.Code()]; ok {
		return fmt.Sprintf("NVMe status %#x (%s)", uint16(s.Code()), text)
	}
	return fmt.Sprintf("NVMe status %#x", uint16(s.Code()))
}
