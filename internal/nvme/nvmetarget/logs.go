package nvmetarget

import (
	"strconv"

	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/target"
)

const (
	retainEvent = 1 << 15
	// roomKelvin is reported as the temperature, since tools take zero for a fault.
	roomKelvin = 293
)

func (c *controller) getLog(cmd *command) {
	id, retain := uint8(cmd.Dword(10)), cmd.Dword(10)&retainEvent != 0
	var page []byte
	switch {
	case (id == nvme.LogDiscovery) != (c.attachment == nil):
	case id == nvme.LogDiscovery:
		page = c.discoveryLog()
	case id == nvme.LogErrors:
		page = make([]byte, 64)
	case id == nvme.LogHealth:
		c.healthLog(cmd)
		return
	case id == nvme.LogFirmware:
		page = make([]byte, 512)
		page[0] = 1
		nvme.PutPadded(page[8:16], firmware)
	case id == nvme.LogEffects:
		page = effectsLog()
	case id == nvme.LogChangedNamespaces:
		page = c.events.changedLog(retain)
	case id == nvme.LogReservation:
		page = c.events.reservationLog(retain)
	}
	if page == nil {
		cmd.fail(nvme.InvalidLogPage)
		return
	}
	replyWithLog(cmd, page)
}

func replyWithLog(cmd *command, page []byte) {
	offset, dwords := cmd.Qword(12), uint64(cmd.Dword(10)>>16|cmd.Dword(11)<<16)+1
	if offset%4 != 0 || offset > uint64(len(page)) {
		cmd.fail(nvme.InvalidField)
		return
	}
	cmd.reply(page[offset:], 4*dwords)
}

// discoveryLog lists what this host may use, on the transport and address by which it came.
func (c *controller) discoveryLog() []byte {
	exports, generation := c.server.catalog.Visible(c.caller)
	page := nvme.Marshal(nvme.DiscoveryHeader{Generation: generation, Records: uint64(len(exports))})
	local := c.caller.Peer.Local
	entry := nvme.DiscoveryEntry{
		Transport: c.admin.transport.kind(), Family: 1, Type: nvme.SubsystemNVM,
		Requirements: 1 << 2, // flow control may be turned off
		Port:         1, Controller: nvme.AnyController, AdminQueueSize: nvme.AdminQueueSize,
	}
	if !local.Addr().Is4() {
		entry.Family = 2
	}
	if entry.Transport == nvme.TransportRDMA {
		copy(entry.TransportSpecific[:], []byte{1, 1, 1}) // connected, any provider, IP-based addressing
	}
	nvme.PutPadded(entry.Service[:], strconv.Itoa(int(local.Port())))
	nvme.PutPadded(entry.Address[:], local.Addr().WithZone("").String())
	for _, export := range exports {
		clear(entry.Subsystem[copy(entry.Subsystem[:], c.server.nqn(export.Name)):])
		page = append(page, nvme.Marshal(&entry)...)
	}
	return page
}

// healthLog gathers the controller's counters off the loop, since they are spread over the vectors.
func (c *controller) healthLog(cmd *command) {
	admin := c.admin.endpoint
	admin.Hold()
	go func() {
		counters, _ := c.attachment.Counters()
		admin.Vector.Call(func() {
			replyWithLog(cmd, healthPage(counters))
			admin.Unhold()
		})
	}()
}

func healthPage(c target.Counters) []byte {
	const dataUnit = 1000 * 512
	page := make([]byte, 512)
	le.PutUint16(page[1:], roomKelvin)
	page[3], page[4] = 100, 10 // spare capacity, and its threshold
	le.PutUint64(page[32:], (c.ReadBytes+dataUnit-1)/dataUnit)
	le.PutUint64(page[48:], (c.WrittenBytes+dataUnit-1)/dataUnit)
	le.PutUint64(page[64:], c.Reads)
	le.PutUint64(page[80:], c.Writes)
	return page
}

func effectsLog() []byte {
	const supported, changesData, ioCommands = 1, 2, 1024
	page := make([]byte, 4096)
	for _, op := range []int{nvme.OpGetLogPage, nvme.OpIdentify, nvme.OpAbort, nvme.OpSetFeatures, nvme.OpGetFeatures, nvme.OpAsyncEvent, nvme.OpKeepAlive, nvme.OpFence} {
		page[4*op] = supported
	}
	for _, op := range []int{nvme.OpFlush, nvme.OpRead, nvme.OpCompare, nvme.OpReservationRegister, nvme.OpReservationReport, nvme.OpReservationAcquire, nvme.OpReservationRelease} {
		page[ioCommands+4*op] = supported
	}
	for _, op := range []int{nvme.OpWrite, nvme.OpWriteZeroes, nvme.OpDatasetManagement} {
		page[ioCommands+4*op] = supported | changesData
	}
	return page
}

func (e *events) changedLog(retain bool) []byte {
	page := make([]byte, 4*maxNamespaces)
	for i, namespace := range e.changedNamespaces {
		le.PutUint32(page[4*i:], namespace)
	}
	if e.changedNamespaces = nil; !retain {
		e.logRead(eventNamespaces)
	}
	return page
}

func (e *events) reservationLog(retain bool) []byte {
	page := make([]byte, 64)
	if len(e.notices) > 0 {
		notice := e.notices[0]
		e.notices = e.notices[1:]
		le.PutUint64(page, notice.number)
		page[8], page[9] = uint8(notice.event), uint8(len(e.notices))
		le.PutUint32(page[12:], notice.namespace)
	}
	if !retain {
		e.logRead(eventReservation)
	}
	return page
}
