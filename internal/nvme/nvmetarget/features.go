package nvmetarget

import (
	"time"

	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/target"
)

type featureKey struct {
	id        uint8
	namespace uint32 // zero unless the feature is per namespace
}

type feature struct {
	initial                             uint32
	changeable, perNamespace, discovery bool
}

var features = map[uint8]feature{
	nvme.FeatureArbitration:            {initial: 7},
	nvme.FeaturePower:                  {},
	nvme.FeatureTemperature:            {initial: 0xffff},
	nvme.FeatureErrorRecovery:          {},
	nvme.FeatureWriteCache:             {initial: 1, changeable: true},
	nvme.FeatureQueues:                 {initial: (maxIOQueues - 1) * 0x10001, changeable: true},
	nvme.FeatureAtomicity:              {changeable: true},
	nvme.FeatureEvents:                 {changeable: true, discovery: true},
	nvme.FeatureKeepAlive:              {changeable: true, discovery: true},
	nvme.FeatureHostID:                 {},
	nvme.FeatureReservationMask:        {changeable: true, perNamespace: true},
	nvme.FeatureReservationPersistence: {changeable: true, perNamespace: true},
}

// findFeature fails the command if it names no feature of this controller.
func (c *controller) findFeature(cmd *command) (key featureKey, f feature, ok bool) {
	key.id = uint8(cmd.Dword(10))
	if f, ok = features[key.id]; !ok || c.attachment == nil && !f.discovery {
		cmd.fail(nvme.InvalidField)
		return key, f, false
	}
	if f.perNamespace {
		if key.namespace, cmd.disk = cmd.Namespace(), c.namespace(cmd.Namespace()); cmd.disk == nil {
			cmd.fail(nvme.InvalidNamespace)
			return key, f, false
		}
	}
	return key, f, true
}

func bit(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

func (c *controller) getFeature(cmd *command) {
	const selectCurrent, selectCapabilities = 0, 3
	key, f, ok := c.findFeature(cmd)
	if !ok {
		return
	}
	value, changed := c.features[key]
	switch selected := cmd.Dword(10) >> 8 & 7; {
	case selected == selectCapabilities:
		cmd.succeed(bit(f.perNamespace)<<1 | bit(f.changeable)<<2)
	case selected != selectCurrent:
		cmd.succeed(uint64(f.initial))
	case key.id == nvme.FeatureHostID && cmd.Dword(11)&extendedHostIDs == 0:
		cmd.fail(nvme.InvalidField)
	case key.id == nvme.FeatureHostID:
		cmd.reply(c.hostID[:], uint64(len(c.hostID)))
	case key.id == nvme.FeatureKeepAlive:
		cmd.succeed(uint64(c.keepAlive.Milliseconds()))
	case key.id == nvme.FeatureReservationPersistence:
		cmd.succeed(bit(cmd.disk.Reservations().Persistent))
	case changed:
		cmd.succeed(uint64(value))
	default:
		cmd.succeed(uint64(f.initial))
	}
}

func (c *controller) setFeature(cmd *command) {
	key, f, ok := c.findFeature(cmd)
	if !ok {
		return
	}
	value := cmd.Dword(11)
	status, result := nvme.Success, uint32(0)
	switch {
	case cmd.Dword(10)>>31 != 0:
		status = nvme.NotSaveable
	case key.id == nvme.FeatureHostID:
		status = nvme.SequenceError // Connect has set it
	case !f.changeable && value != f.initial:
		status = nvme.NotChangeable
	case key.id == nvme.FeatureQueues:
		value, status = c.allocateQueues(value)
		result = value
	case key.id == nvme.FeatureKeepAlive:
		c.keepAlive = time.Duration(value) * time.Millisecond
		c.keptAlive()
	case key.id == nvme.FeatureWriteCache:
		c.writeThrough.Store(value&1 == 0)
	case key.id == nvme.FeatureReservationPersistence:
		setPersistence(cmd, value&1 != 0)
		return
	}
	if status == nvme.Success {
		if c.features == nil {
			c.features = map[featureKey]uint32{}
		}
		c.features[key] = value
	}
	cmd.complete(status, uint64(result), rdma.Local{})
}

func (c *controller) allocateQueues(asked uint32) (uint32, nvme.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case len(c.queues) > 0:
		return 0, nvme.SequenceError
	case uint16(asked) == 0xffff || asked>>16 == 0xffff:
		return 0, nvme.InvalidField
	}
	c.queueCount = min(int(max(asked&0xffff, asked>>16))+1, maxIOQueues)
	return uint32(c.queueCount-1) * 0x10001, nvme.Success
}

func setPersistence(cmd *command, persistent bool) {
	request := &reservation.Command{Action: reservation.SetPersistence, Persistence: reservation.Volatile}
	if persistent {
		request.Persistence = reservation.Persistent
	}
	if persistent && !cmd.disk.CanPersistReservations() {
		cmd.fail(nvme.NotChangeable)
		return
	}
	cmd.submit(target.Op{Kind: target.Reserve, Reservation: request})
}
