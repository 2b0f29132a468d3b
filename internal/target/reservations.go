package target

import (
	"encoding/json"
	"fmt"

	"github.com/millrace-storage/millrace/internal/reservation"
)

// reservationFormat is the version of the stored form.
const reservationFormat = 1

type storedReservations struct {
	Format int `json:"format"`
	reservation.State
}

// Reservations returns the current state, which never changes. Any goroutine may call it.
func (d *Disk) Reservations() *reservation.State { return d.reserved.Load() }

// CanPersistReservations reports whether reservations can outlive the server.
func (d *Disk) CanPersistReservations() bool { return d.state != "" }

func (d *Disk) reservationFile() string { return "reservations-" + d.ID.String() + ".json" }

// loadReservations fails on a damaged file, since forgetting a reservation would unfence a host.
func (d *Disk) loadReservations() error {
	var stored storedReservations
	d.reserved.Store(&stored.State)
	if d.state == "" {
		return nil
	}
	data, err := d.state.Load(d.reservationFile())
	if data == nil || err != nil {
		return err
	}
	if err = json.Unmarshal(data, &stored); err == nil && stored.Format != reservationFormat {
		err = fmt.Errorf("format %d is not known to this release", stored.Format)
	}
	if err != nil {
		return fmt.Errorf("cannot read the reservations of volume %s (%w): restore %s, or remove it to drop them", d.Name, err, d.state.Path(d.reservationFile()))
	}
	return nil
}

// applyReservation runs on a worker that holds the whole disk.
func (d *Disk) applyReservation(command reservation.Command) error {
	before := d.Reservations()
	after, notices, err := before.Apply(command)
	if err != nil {
		return err
	}
	if d.state != "" && (before.Persistent || after.Persistent) {
		stored := storedReservations{Format: reservationFormat}
		if after.Persistent {
			stored.State = *after
		}
		data, err := json.Marshal(stored)
		if err == nil {
			err = d.state.Store(d.reservationFile(), data)
		}
		if err != nil {
			return err
		}
	}
	d.reserved.Store(after)
	for _, notice := range notices {
		d.catalog.Announce(Change{Kind: ReservationChanged, Disk: d, Event: notice.Event},
			func(a *Attachment) bool { return a.ID == notice.Host })
	}
	return nil
}
