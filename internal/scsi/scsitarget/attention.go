package scsitarget

import (
	"math/bits"
	"slices"

	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
)

// attentions lists the unit attentions, the most urgent first. Each is a bit of Nexus.attentions.
var attentions = []scsi.Result{
	scsi.UnitWasReset, scsi.NexusWasLost, scsi.LUNsChanged, scsi.CapacityChanged,
	scsi.RegistrationPreempted, scsi.ReservationPreempted, scsi.ReservationReleased,
}

var reservationAttentions = map[reservation.Event]scsi.Result{
	reservation.RegistrationPreempted: scsi.RegistrationPreempted,
	reservation.ReservationReleased:   scsi.ReservationReleased,
	reservation.ReservationPreempted:  scsi.ReservationPreempted,
}

func attentionBit(attention scsi.Result) uint32 { return 1 << slices.Index(attentions, attention) }

// Changed implements target.Listener.
func (n *Nexus) Changed(change target.Change) {
	if !n.ready.Load() {
		return // the host has seen nothing yet
	}
	switch change.Kind {
	case target.DisksChanged:
		n.raise(nil, scsi.LUNsChanged)
	case target.Resized:
		n.raise(change.Disk, scsi.CapacityChanged)
	case target.DiskReset:
		n.raise(change.Disk, scsi.UnitWasReset)
	case target.ReservationChanged:
		n.raise(change.Disk, reservationAttentions[change.Event])
	}
}

// raise sets a unit attention for a disk, or with nil for all.
func (n *Nexus) raise(disk *target.Disk, attention scsi.Result) {
	for lun, d := range n.disks() {
		if d != nil && (disk == nil || d == disk) {
			n.attentions[lun].Or(attentionBit(attention))
		}
	}
}

// takeAttention returns and clears a logical unit's most urgent attention, or returns Good.
func (n *Nexus) takeAttention(lun scsi.LUN) scsi.Result {
	pending := &n.attentions[lun.Index()]
	for set := pending.Load(); set != 0; set = pending.Load() {
		if pending.CompareAndSwap(set, set&(set-1)) {
			return attentions[bits.TrailingZeros32(set)]
		}
	}
	return scsi.Good
}
