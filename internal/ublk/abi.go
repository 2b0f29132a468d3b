package ublk

// What follows mirrors linux/ublk_cmd.h.

// Commands are encoded as ioctls are, which Linux takes from 6.4 on.
const (
	readsArgument   = 2 << 30
	changesArgument = 3 << 30
	controlCommand  = 32<<16 | 'u'<<8
	queueCommand    = 16<<16 | 'u'<<8

	addDevice         = changesArgument | controlCommand | 0x04
	deleteDevice      = changesArgument | controlCommand | 0x05
	startDevice       = changesArgument | controlCommand | 0x06
	stopDevice        = changesArgument | controlCommand | 0x07
	setParameters     = changesArgument | controlCommand | 0x08
	deleteDeviceLater = readsArgument | controlCommand | 0x14

	fetch          = changesArgument | queueCommand | 0x20
	commitAndFetch = changesArgument | queueCommand | 0x21
)

const (
	anyDevice         = 1<<32 - 1
	noQueue           = 1<<16 - 1
	featureIoctlCodes = 1 << 6
	maxQueueDepth     = 4096
	sectorShift       = 9
)

// The operations and flags of a descriptor.
const (
	opRead        = 0
	opWrite       = 1
	opFlush       = 2
	opDiscard     = 3
	opWriteZeroes = 5
	opMask        = 0xFF
	flagFUA       = 1 << 13
	flagNoUnmap   = 1 << 15
)

// The bits of parameters.
const (
	hasBasic   = 1 << 0
	hasDiscard = 1 << 1

	attributeReadOnly      = 1 << 0
	attributeVolatileCache = 1 << 2
	attributeFUA           = 1 << 3
)

// controlArgument is struct ublksrv_ctrl_cmd.
type controlArgument struct {
	Device        uint32
	Queue, Length uint16
	Address, Data uint64
	_             uint64
}

// deviceInfo is struct ublksrv_ctrl_dev_info.
type deviceInfo struct {
	Queues, Depth       uint16
	_                   uint32
	MaxTransfer, Device uint32
	Process             int32
	_                   uint32
	Features            uint64
	_                   [4]uint64
}

// parameters is the start of struct ublk_params.
type parameters struct {
	Length, Parts uint32

	Attributes                                             uint32
	BlockShift, PhysicalShift, OptimalShift, SmallestShift uint8
	MaxSectors, _                                          uint32
	Sectors, _                                             uint64

	_, DiscardGranularity               uint32
	MaxDiscardSectors, MaxZeroesSectors uint32
	MaxDiscardSegments, _               uint16
}

// descriptor is struct ublksrv_io_desc, which the kernel fills in shared memory.
type descriptor struct {
	operation, sectors uint32
	sector             uint64
	_                  uint64
}
