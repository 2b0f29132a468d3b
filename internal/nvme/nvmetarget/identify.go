package nvmetarget

import (
	"encoding/hex"
	"math/bits"

	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/target"
)

// firmware is constant, since hosts refuse to join controllers of one subsystem that differ in it.
const firmware = "1"

func (c *controller) identify(cmd *command) {
	kind, id := uint8(cmd.Dword(10)), cmd.Namespace()
	var page []byte
	switch {
	case kind == nvme.IdentifyController:
		page = nvme.Marshal(c.describe())
	case c.attachment == nil || kind > nvme.IdentifyDescriptors:
		cmd.fail(nvme.InvalidField)
		return
	case kind == nvme.IdentifyActive && id < nvme.AllNamespaces-1:
		for index, disk := range c.disks() {
			if disk != nil && uint32(index) >= id {
				page = le.AppendUint32(page, uint32(index+1))
			}
		}
	case id == 0 || id > maxNamespaces || kind == nvme.IdentifyDescriptors && c.namespace(id) == nil:
		cmd.fail(nvme.InvalidNamespace)
		return
	case kind == nvme.IdentifyDescriptors:
		disk := c.namespace(id)
		page = nvme.AppendDescriptor(nvme.AppendDescriptor(nil, nvme.DescriptorNGUID, disk.ID[:]), nvme.DescriptorUUID, disk.ID[:])
	case c.namespace(id) != nil: // an inactive namespace is all zeros
		page = nvme.Marshal(describeNamespace(c.namespace(id)))
	}
	cmd.reply(page, nvme.IdentifySize)
}

func (c *controller) describe() *nvme.Controller {
	id := &nvme.Controller{
		MDTS: uint8(bits.TrailingZeros(maxTransfer) - 12), CNTLID: c.id, VER: version,
		CTRATT:    1,      // 128-bit host identifiers
		CNTRLTYPE: 2,      // discovery
		LPA:       1 << 2, // logs are read at offsets
		AERL:      maxEvents - 1, KAS: 1, MAXCMD: maxQueueSize,
		SGLS: 1 | nvme.SGLsKeyed | nvme.SGLsOffset,
	}
	serial := target.DeriveID(c.server.catalog.Server, c.subsystem)
	nvme.PutPadded(id.SN[:], hex.EncodeToString(serial[:len(id.SN)/2]))
	nvme.PutPadded(id.MN[:], nvme.Model)
	nvme.PutPadded(id.FR[:], firmware)
	copy(id.SUBNQN[:], c.subsystem)
	if c.attachment == nil {
		return id
	}
	id.CNTRLTYPE, id.RAB, id.ACL = 1, 6, 3
	id.CMIC = 1<<0 | 1<<1 // several ports and controllers
	id.FRMW = 1<<0 | 1<<1 // one read-only slot
	id.LPA |= 1 << 1      // the command effects log
	id.VWC = 1 | 3<<1     // a write cache, and a flush of all namespaces
	id.OAES, id.NN, id.FUSES = nvme.EventsNamespace, maxNamespaces, 1
	id.ONCS = nvme.SupportsCompare | nvme.SupportsWriteZeroes | nvme.SupportsSaveSelect | nvme.SupportsReservations | nvme.SupportsDSM
	id.SQES, id.CQES, id.MSDBD = 0x66, 0x44, 1
	id.IOCCSZ, id.IORCSZ = (nvme.CommandSize+maxInCapsule)/16, nvme.CompletionSize/16
	return id
}

func describeNamespace(d *target.Disk) *nvme.Namespace {
	// Sizes are zero-based counts of blocks.
	blocks := func(size int) uint16 { return uint16(min(max(size>>d.BlockShift, 1), nvme.MaxBlocks) - 1) }
	physical := blocks(d.PhysicalBlockSize)
	ns := &nvme.Namespace{
		NSZE: d.Blocks(), NCAP: d.Blocks(), NUSE: d.Blocks(), NMIC: 1, RESCAP: reservationAllTypes, NGUID: d.ID,
		NSFEAT: nvme.NamespaceAtomics | nvme.NamespaceOptimal,
		NAWUN:  blocks(maxTransfer), NAWUPF: physical, NACWU: blocks(maxFusedBytes),
		NPWG: physical, NPWA: physical, NPDG: physical, NPDA: physical, NOWS: blocks(d.OptimalIOSize),
	}
	ns.LBAF[0].Shift = uint8(d.BlockShift)
	if d.DiscardZeroes {
		ns.DLFEAT = 1 | 1<<3 // discarded blocks read as zeros, and Write Zeroes can discard
	}
	if d.CanPersistReservations() {
		ns.RESCAP |= 1
	}
	if d.Shared != nil {
		ns.RESCAP, ns.NACWU = 0, 0
	}
	if d.ReadOnly {
		ns.NSATTR = 1
	}
	return ns
}
