package nvme

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"strings"
)

// DiscoveryNQN names the discovery subsystem of any server.
const DiscoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"

// Fields of Connect.
const (
	MaxNQN          = 223
	AnyController   = 0xffff
	MaxControllerID = 0xffef
	// NoFlowControl in dword 11 asks that completions need not report the queue's head.
	NoFlowControl = 1 << 18
	// HeadUnused, as the head in Connect's completion, grants that.
	HeadUnused = 0xffff
	// ConnectAuthenticate and ConnectSecureChannel, in its result, say what the host must do next.
	ConnectAuthenticate  = 1 << 17
	ConnectSecureChannel = 1 << 18
	// AdminQueueSize is the least, and on RDMA the most, entries of an admin queue.
	AdminQueueSize = 32
)

// The result of a ConnectInvalid names the wrong field by its offset, in the command or its data.
const (
	WrongQueueID    = 42
	WrongQueueSize  = 44
	WrongHostID     = 1 << 16
	WrongController = 1<<16 | 16
	WrongSubsystem  = 1<<16 | 256
	WrongHostNQN    = 1<<16 | 512
)

// Properties, and their bits.
const (
	PropertyCapabilities  = 0x00
	PropertyVersion       = 0x08
	PropertyConfiguration = 0x14
	PropertyStatus        = 0x1c

	ConfigEnable       = 1 << 0
	ConfigShutdown     = 1 << 14
	ConfigShutdownMask = 3 << 14
	ConfigEntrySizes   = 6<<16 | 4<<20

	StatusReady        = 1 << 0
	StatusFatal        = 1 << 1
	StatusShuttingDown = 1 << 2
	StatusShutDown     = 2 << 2
	StatusShutdownMask = 3 << 2
)

// ConnectData is the data of a Connect command.
type ConnectData struct {
	HostID     [16]byte
	Controller uint16
	_          [238]byte
	Subsystem  [256]byte
	Host       [256]byte
	_          [256]byte
}

// ConnectDataSize is its length on the wire.
const ConnectDataSize = 1024

// RDMARequest is the private data of a connection request.
type RDMARequest struct {
	Format, Queue uint16
	ReceiveSize   uint16
	SendSize      uint16 // zero-based
	Controller    uint16
	_             [22]byte
}

// RDMAAccept is the private data of its acceptance.
type RDMAAccept struct {
	Format, ReceiveSize uint16
	_                   [28]byte
}

// RDMAReject is the private data of its refusal.
type RDMAReject struct{ Format, Status uint16 }

// Values of RDMAReject.Status.
const (
	RejectLength    = 1
	RejectFormat    = 2
	RejectSendSize  = 4
	RejectResources = 6
	RejectReadDepth = 7
)

// Transport types in a discovery entry.
const (
	TransportRDMA = 1
	TransportTCP  = 3
)

// DiscoveryRecordSize is the length of the discovery log's header, and of each entry.
const DiscoveryRecordSize = 1024

// SubsystemNVM is the type of an entry that has namespaces.
const SubsystemNVM = 2

// DiscoveryHeader opens the discovery log.
type DiscoveryHeader struct {
	Generation, Records uint64
	_                   [1008]byte
}

// DiscoveryEntry is one way to one subsystem.
type DiscoveryEntry struct {
	Transport, Family, Type, Requirements uint8
	Port, Controller, AdminQueueSize      uint16
	_                                     [22]byte
	Service                               [32]byte
	_                                     [192]byte
	Subsystem, Address, TransportSpecific [256]byte
}

// Marshal returns the wire form of one of this package's structures.
func Marshal(structure any) []byte {
	data, err := binary.Append(nil, le, structure)
	if err != nil {
		panic(err) // not a fixed-size structure
	}
	return data
}

// Unmarshal reads one from the start of data.
func Unmarshal(data []byte, structure any) error {
	if _, err := binary.Decode(data, le, structure); err != nil {
		return fmt.Errorf("%d bytes are too few for %T", len(data), structure)
	}
	return nil
}

// Text returns a field without its padding of spaces or zeros.
func Text(field []byte) string {
	field, _, _ = bytes.Cut(field, []byte{0})
	return strings.TrimRight(string(field), " ")
}

// PutPadded fills an ASCII field, which is padded with spaces.
func PutPadded(field []byte, text string) {
	for i := copy(field, text); i < len(field); i++ {
		field[i] = ' '
	}
}
