// Package scsi has the encodings that SCSI's targets and initiators share (SAM-5, SPC-4, SBC-3). It does no I/O.
package scsi

import "encoding/binary"

var be = binary.BigEndian

// Operation codes.
const (
	OpTestUnitReady      = 0x00
	OpRequestSense       = 0x03
	OpRead6              = 0x08
	OpWrite6             = 0x0a
	OpInquiry            = 0x12
	OpModeSelect6        = 0x15
	OpReserve6           = 0x16
	OpRelease6           = 0x17
	OpModeSense6         = 0x1a
	OpStartStopUnit      = 0x1b
	OpPreventAllow       = 0x1e
	OpReadCapacity10     = 0x25
	OpRead10             = 0x28
	OpWrite10            = 0x2a
	OpWriteVerify10      = 0x2e
	OpVerify10           = 0x2f
	OpPrefetch10         = 0x34
	OpSynchronizeCache10 = 0x35
	OpReadDefectData10   = 0x37
	OpWriteSame10        = 0x41
	OpUnmap              = 0x42
	OpModeSelect10       = 0x55
	OpModeSense10        = 0x5a
	OpPersistentIn       = 0x5e
	OpPersistentOut      = 0x5f
	OpExtendedCopy       = 0x83
	OpReceiveCopyResults = 0x84
	OpRead16             = 0x88
	OpCompareAndWrite    = 0x89
	OpWrite16            = 0x8a
	OpOrWrite16          = 0x8b
	OpWriteVerify16      = 0x8e
	OpVerify16           = 0x8f
	OpPrefetch16         = 0x90
	OpSynchronizeCache16 = 0x91
	OpWriteSame16        = 0x93
	OpServiceIn16        = 0x9e
	OpReportLUNs         = 0xa0
	OpMaintenanceIn      = 0xa3
	OpRead12             = 0xa8
	OpWrite12            = 0xaa
	OpWriteVerify12      = 0xae
	OpVerify12           = 0xaf
	OpReadDefectData12   = 0xb7
)

// Service actions of OpServiceIn16.
const (
	ActionReadCapacity = 0x10
	ActionLBAStatus    = 0x12
)

// Bits of a CDB's second byte.
const (
	FlagFUA   = 0x08
	FlagUnmap = 0x08 // of WRITE SAME
)

// Vital product data pages.
const (
	PageSupported       = 0x00
	PageSerial          = 0x80
	PageIdentifiers     = 0x83
	PageExtended        = 0x86
	PageBlockLimits     = 0xb0
	PageCharacteristics = 0xb1
	PageProvisioning    = 0xb2
)

// Bits that both ends read: of READ CAPACITY(16)'s byte 14, the provisioning page's byte 5, and a mode
// parameter header's device-specific byte.
const (
	CapacityThin       = 0x80
	CapacityReadsZeros = 0x40

	ProvisioningUnmap       = 0x80
	ProvisioningWriteSame16 = 0x40
	ProvisioningWriteSame10 = 0x20
	ProvisioningReadsZeros  = 0x04

	ModeWriteProtected = 0x80
	ModeFUA            = 0x10
)

// CDB is a command descriptor block, padded with zeros.
type CDB [16]byte

// Size returns the length that the operation code's group implies.
func (c *CDB) Size() int { return [8]int{6, 10, 10, 16, 16, 12, 16, 16}[c[0]>>5] }

// Action returns the service action of an operation that has one.
func (c *CDB) Action() uint8 { return c[1] & 0x1f }

// Blocks returns the range of a block command.
func (c *CDB) Blocks() (first, count uint64) {
	if c.Size() == 6 {
		return uint64(be.Uint32(c[:]) & 0x1fffff), uint64(c[4]-1) + 1 // zero means 256
	} else if c.Size() == 16 {
		return be.Uint64(c[2:]), uint64(c.Length())
	}
	return uint64(be.Uint32(c[2:])), uint64(c.Length())
}

// Length returns the transfer, parameter list or allocation length, where it is in its usual place.
func (c *CDB) Length() uint32 {
	switch c.Size() {
	case 6:
		return uint32(c[4])
	case 10:
		return uint32(be.Uint16(c[7:]))
	case 12:
		return be.Uint32(c[6:])
	}
	return be.Uint32(c[10:])
}

// Block16 returns a 16-byte block command.
func Block16(opcode, flags uint8, first uint64, count uint32) CDB {
	c := CDB{opcode, flags}
	be.PutUint64(c[2:], first)
	be.PutUint32(c[10:], count)
	return c
}

// LUN is a logical unit number as it travels.
type LUN uint64

// MaxLUN is the highest index that flat addressing holds.
const MaxLUN = 1<<14 - 1

// LUNOf uses peripheral addressing up to 255, and flat addressing above.
func LUNOf(index int) LUN {
	if index > 255 {
		index |= 0x4000
	}
	return LUN(index) << 48
}

// Index inverts LUNOf. It is above MaxLUN for other forms of address.
func (l LUN) Index() uint64 {
	if method := l >> 62; l<<16 == 0 && (method == 1 || l>>56 == 0) {
		return uint64(l>>48) & MaxLUN
	}
	return MaxLUN + 1
}

// Designator returns a logical unit's best name in a device identification page: its NAA name, or else its
// EUI-64, or else its vendor's. It returns nil if there is none.
func Designator(page []byte) (best []byte) {
	bestKind := uint8(0)
	for rest := page[min(4, len(page)):]; len(rest) >= 4 && len(rest) >= 4+int(rest[3]); rest = rest[4+int(rest[3]):] {
		// With the association in bits 4 and 5 included, kinds 1 to 3 name the logical unit.
		kind, name := rest[1]&0x3f, rest[4:4+int(rest[3])]
		if kind <= 3 && (kind > bestKind || kind == bestKind && len(name) > len(best)) {
			best, bestKind = name, kind
		}
	}
	return best
}
