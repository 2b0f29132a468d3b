package scsitarget

import (
	"encoding/hex"
	"slices"
	"strings"

	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// The prefixes of registrants' stored names, which go on with the initiator port's name.
const (
	ISCSIHostPrefix = "iscsi:"
	SRPHostPrefix   = "srp:"
)

// typeCodes has SCSI's code for each reservation.Type.
var typeCodes = []uint8{0, 1, 3, 5, 6, 7, 8}

const registerIgnoringKey = 6

// persistentActions is indexed by the service action. Every change waits for earlier I/O and fails the I/O
// behind it, so "preempt and abort" is "preempt".
var persistentActions = []reservation.Action{
	reservation.SetKey, reservation.Reserve, reservation.Release, reservation.Clear,
	reservation.Preempt, reservation.Preempt, registerIgnoringKey: reservation.SetKey,
}

// persistentReports is indexed by the service action.
var persistentReports = []func(*target.Disk, *reservation.State) []byte{readKeys, readReservation, reportCapabilities, readFullStatus}

func (t *Task) reserve6() {
	const thirdPartyOrExtent = 0x11
	if t.CDB[1]&thirdPartyOrExtent != 0 {
		t.finish(scsi.InvalidField)
		return
	}
	action, q := reservation.LegacyRelease, t.queue
	if t.CDB[0] == scsi.OpReserve6 {
		action = reservation.LegacyReserve
		q.server.mu.Lock()
		q.nexus.reserved[t.disk] = struct{}{}
		q.server.mu.Unlock()
	}
	t.changeReservation(&reservation.Command{Action: action})
}

func (t *Task) changeReservation(command *reservation.Command) {
	if t.queue.nexus.attachment.Ended() {
		t.finish(scsi.AbortedCommand)
	} else {
		t.submit(target.Op{Kind: target.Reserve, Reservation: command})
	}
}

func (t *Task) preparePersistentOut() scsi.Result {
	const listSize = 24
	if be.Uint32(t.CDB[5:]) != listSize {
		return scsi.ParameterListLength
	}
	return t.need(listSize)
}

func (t *Task) persistentOut() {
	const persist, specifyPorts = 0x01, 0x08
	list, action := t.Data.Bytes, t.CDB.Action()
	command := &reservation.Command{
		Action: persistentActions[action], Key: be.Uint64(list), NewKey: be.Uint64(list[8:]), IgnoreKey: action == registerIgnoringKey,
		Type: reservation.Type(max(slices.Index(typeCodes, t.CDB[2]), 0)), // a scope other than the unit makes it invalid
	}
	if command.Action == reservation.SetKey {
		if command.Persistence = reservation.Volatile; list[20]&persist != 0 {
			command.Persistence = reservation.Persistent
		}
	}
	if list[20]&specifyPorts != 0 || command.Persistence == reservation.Persistent && !t.disk.CanPersistReservations() {
		t.finish(scsi.InvalidParameter)
		return
	}
	t.changeReservation(command)
}

func (t *Task) persistentIn() {
	if state := t.disk.Reservations(); state.Legacy != "" {
		t.finish(scsi.ReservationConflict)
	} else {
		t.reply(persistentReports[t.CDB.Action()](t.disk, state), t.CDB.Length())
	}
}

func withGeneration(state *reservation.State, body []byte) []byte {
	return append(be.AppendUint32(be.AppendUint32(nil, state.Generation), uint32(len(body))), body...)
}

func readKeys(_ *target.Disk, state *reservation.State) []byte {
	var keys []byte
	for _, r := range state.Registrants {
		keys = be.AppendUint64(keys, r.Key)
	}
	return withGeneration(state, keys)
}

func readReservation(_ *target.Disk, state *reservation.State) []byte {
	if state.Type == reservation.None {
		return withGeneration(state, nil)
	}
	key, _ := state.Key(state.Holder) // zero where all registrants hold it
	return withGeneration(state, append(be.AppendUint64(nil, key), 0, 0, 0, 0, 0, typeCodes[state.Type], 0, 0))
}

func reportCapabilities(disk *target.Disk, state *reservation.State) []byte {
	// A target has one port, so that a registration is always for all of them.
	const compatibleWithReserve6, allPorts, typesValid = 0x10, 0x04, 0x80
	page := []byte{0, 8, compatibleWithReserve6 | allPorts, typesValid, 0xea, 0x01, 0, 0}
	if disk.CanPersistReservations() {
		page[2] |= 1
	}
	if state.Persistent {
		page[3] |= 1
	}
	return page
}

func readFullStatus(_ *target.Disk, state *reservation.State) []byte {
	var body []byte
	for _, r := range state.Registrants {
		record, id := make([]byte, 24), transportID(r.Host)
		be.PutUint64(record, r.Key)
		if state.Holds(r.Host) {
			record[12], record[13] = 1, typeCodes[state.Type]
		}
		be.PutUint16(record[18:], 1) // the target port
		be.PutUint32(record[20:], uint32(len(id)))
		body = append(append(body, record...), id...)
	}
	return withGeneration(state, body)
}

// transportID names a registrant (SPC-4 section 7.6.4). A host of another protocol has "no specific protocol".
func transportID(host reservation.Host) []byte {
	id := make([]byte, 24)
	if port, ok := strings.CutPrefix(string(host), ISCSIHostPrefix); ok {
		size := max(len(port)+4, 20) &^ 3
		id = append(be.AppendUint16([]byte{0x45, 0}, uint16(size)), port...)
		return append(id, make([]byte, size-len(port))...)
	} else if port, ok := strings.CutPrefix(string(host), SRPHostPrefix); ok {
		id[0] = 0x04
		_, _ = hex.Decode(id[8:], []byte(port[:min(len(port), 32)])) // the SRP target made it
	} else {
		id[0] = 0x0f
	}
	return id
}
