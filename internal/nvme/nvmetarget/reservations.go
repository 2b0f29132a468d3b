package nvmetarget

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"strings"

	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/target"
)

var le = binary.LittleEndian

// hostPrefix starts the stored name of an NVMe registrant, which goes on with its host identifier.
const hostPrefix = "nvme:"

const (
	notConnected        = 0xffff // as a controller id: the registrant is not connected
	statusHostIDFormat  = nvme.Status(0x018)
	reservationRecord   = 64
	ignoreExistingKey   = 1 << 3
	extendedHostIDs     = 1 << 0
	reservationAllTypes = 0x7e | 1<<7 // RESCAP: all six types, and "ignore existing key" as of revision 1.3
)

func registrantOf(hostID [16]byte) reservation.Host {
	return reservation.Host(hostPrefix + hex.EncodeToString(hostID[:]))
}

// hostIDOf inverts registrantOf. A host of another protocol gets a stable stand-in.
func hostIDOf(host reservation.Host) []byte {
	if id, err := hex.DecodeString(strings.TrimPrefix(string(host), hostPrefix)); err == nil && len(id) == 16 {
		return id
	}
	sum := sha256.Sum256([]byte(host))
	return sum[:16]
}

// reservationActions maps each command's action field.
var reservationActions = map[uint8][]reservation.Action{
	nvme.OpReservationRegister: {reservation.Register, reservation.Unregister, reservation.Replace},
	// Every change waits for earlier I/O and fails the I/O behind it, so "preempt and abort" is "preempt".
	nvme.OpReservationAcquire: {reservation.Reserve, reservation.Preempt, reservation.Preempt},
	nvme.OpReservationRelease: {reservation.Release, reservation.Clear},
}

func (c *command) changeReservation() {
	bits, data, actions := c.Dword(10), c.data.Bytes, reservationActions[c.Opcode()]
	size := 16
	if c.Opcode() == nvme.OpReservationRelease {
		size = 8
	}
	if len(data) < size {
		c.fail(nvme.InvalidDataLength)
		return
	}
	request := &reservation.Command{Key: le.Uint64(data), NewKey: le.Uint64(data[size-8:]), Type: reservation.Type(bits >> 8), IgnoreKey: bits&ignoreExistingKey != 0}
	valid := int(bits&7) < len(actions)
	if c.Opcode() == nvme.OpReservationRegister {
		request.Persistence = [...]reservation.Persistence{2: reservation.Volatile, 3: reservation.Persistent}[bits>>30]
		valid = valid && bits>>30 != 1 && (request.Persistence != reservation.Persistent || c.disk.CanPersistReservations())
	} else if request.IgnoreKey {
		valid = false
	}
	if !valid {
		c.fail(nvme.InvalidField)
		return
	}
	request.Action = actions[bits&7]
	c.submit(target.Op{Kind: target.Reserve, Reservation: request})
}

func (c *command) reportReservation() {
	if c.Dword(11)&extendedHostIDs == 0 {
		c.fail(statusHostIDFormat) // fabrics hosts have 128-bit identifiers
		return
	}
	state := c.disk.Reservations()
	page := make([]byte, reservationRecord*(1+len(state.Registrants)))
	le.PutUint32(page, state.Generation)
	page[4] = uint8(state.Type)
	le.PutUint16(page[5:], uint16(len(state.Registrants)))
	if state.Persistent {
		page[9] = 1
	}
	for i, r := range state.Registrants {
		record := page[reservationRecord*(1+i):]
		le.PutUint16(record, c.queue.server.controllerOf(r.Host, c.queue.controller.subsystem))
		if state.Holds(r.Host) {
			record[2] = 1
		}
		le.PutUint64(record[8:], r.Key)
		copy(record[16:], hostIDOf(r.Host))
	}
	c.reply(page, 4*(uint64(c.Dword(10))+1))
}

// controllerOf returns the lowest id among a host's controllers.
func (s *server) controllerOf(host reservation.Host, subsystem string) uint16 {
	s.mu.Lock()
	defer s.mu.Unlock()
	lowest := uint16(notConnected)
	for id, c := range s.controllers {
		if c.caller.ID == host && c.subsystem == subsystem {
			lowest = min(lowest, id)
		}
	}
	return lowest
}
