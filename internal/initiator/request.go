// Package initiator is what every protocol's client shares: queues, tags, timeouts, reconnecting, and the
// choice among paths. A protocol supplies a Driver, which only connects and speaks.
//
// A session has lanes, each on one vector, and paths, each to one address. Where a lane meets a path is a
// Port, which the driver backs with one connection.
package initiator

import (
	"errors"
	"time"
)

// Op is the kind of a Request.
type Op uint8

// The operations.
const (
	Read Op = iota
	Write
	Flush
	Discard
	WriteZeroes
	// CompareAndWrite compares the range with the first half of Data and, if equal, writes the second half.
	CompareAndWrite
	// Custom carries a protocol's own command, in Request.Command.
	Custom
)

// Request is one operation. From its submission until it is returned, it and its Data belong to the queue.
type Request struct {
	Op Op
	// FUA makes a write durable before it completes.
	FUA bool
	// Deallocate lets WriteZeroes free the storage.
	Deallocate bool
	Offset     int64
	// Length is the size of a Discard or WriteZeroes. For other operations it is set from Data.
	Length int64
	Data   []byte
	// Tag is the caller's own.
	Tag uint64
	// Err is the outcome.
	Err error
	// Command is for use within this module.
	Command any

	owner        owner
	born, issued time.Duration
}

// owner takes requests back, on their lane's loop.
type owner interface{ finished(*Request) }

// Errors that mean the same in every protocol. Drivers wrap them, with the protocol's own status.
var (
	ErrClosed       = errors.New("the device is closed")
	ErrDisconnected = errors.New("the connection to the server was lost")
	ErrOutOfRange   = errors.New("the range is outside the volume")
	ErrInvalid      = errors.New("the request is not whole blocks, or is too large")
	ErrReadOnly     = errors.New("the volume is read-only")
	ErrMiscompare   = errors.New("the data differs")
	ErrReserved     = errors.New("another host holds a reservation")
	ErrNoSpace      = errors.New("the server is out of space")
	ErrNotFound     = errors.New("no such volume")
	ErrDenied       = errors.New("access denied")
)

// Info describes a volume as its server presents it.
type Info struct {
	// Name is what the protocol calls the volume: its NQN, IQN, port id, device path or file.
	Name string `json:"name"`
	// ID tells the volume from any other. It is empty if the protocol has none.
	ID                string `json:"id,omitempty"`
	Model             string `json:"model,omitempty"`
	Serial            string `json:"serial,omitempty"`
	Size              int64  `json:"size"`
	BlockSize         int    `json:"block_size"`
	PhysicalBlockSize int    `json:"physical_block_size"`
	ReadOnly          bool   `json:"read_only"`
	// The most bytes in one request of each kind. Zero means that it is not supported.
	MaxTransfer        int   `json:"max_transfer"`
	MaxDiscard         int64 `json:"max_discard"`
	MaxWriteZeroes     int64 `json:"max_write_zeroes"`
	MaxCompareAndWrite int   `json:"max_compare_and_write"`
	// Extensible says that a write past the end makes the volume longer, as it does a file.
	Extensible bool `json:"-"`
	// Fabric is hardware, software or tcp.
	Fabric     string `json:"fabric"`
	Queues     int    `json:"queues"`
	PollQueues int    `json:"nr_poll_queues"`
}

// limit returns the most bytes of one request.
func (i *Info) limit(op Op) int64 {
	switch op {
	case Discard:
		return i.MaxDiscard
	case WriteZeroes:
		return i.MaxWriteZeroes
	case CompareAndWrite:
		return int64(i.MaxCompareAndWrite)
	default:
		return int64(i.MaxTransfer)
	}
}

// check sets r.Length, and refuses what the server would.
func (i *Info) check(r *Request) error {
	switch r.Op {
	case Flush, Custom:
		r.Length = 0
		return nil
	case Read, Write:
		r.Length = int64(len(r.Data))
	case CompareAndWrite:
		r.Length = int64(len(r.Data) / 2)
	case Discard, WriteZeroes:
	default:
		return errors.ErrUnsupported
	}
	switch limit := i.limit(r.Op); {
	case r.Op != Read && i.ReadOnly:
		return ErrReadOnly
	case limit == 0:
		return errors.ErrUnsupported
	case r.Length <= 0 || r.Length > limit || (r.Offset|r.Length)&int64(i.BlockSize-1) != 0 || r.Op == CompareAndWrite && len(r.Data)%2 != 0:
		return ErrInvalid
	case r.Offset < 0 || r.Length > i.Size-r.Offset && (!i.Extensible || r.Op != Write):
		return ErrOutOfRange
	}
	return nil
}
