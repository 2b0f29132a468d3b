package millrace

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/millrace-storage/millrace/internal/target"
)

// served is a volume whose storage is open. It never changes: a reload makes a new one, with the same disks.
type served struct {
	*plan
	folder string
	disks  map[int]*servedDisk // by LUN
}

// withPlan returns the volume with other settings, and those of its disks that they keep. It takes a nil v.
func (v *served) withPlan(p *plan) *served {
	next := &served{plan: p, disks: map[int]*servedDisk{}}
	if v != nil {
		next.folder = v.folder
		maps.Copy(next.disks, v.disks)
		maps.DeleteFunc(next.disks, func(lun int, _ *servedDisk) bool { _, kept := p.parts[lun]; return !kept })
	}
	return next
}

func (v *served) export() *target.Export {
	e := &target.Export{
		Name: v.name, Rules: v.rules, Secrets: target.Secrets(v.secrets),
		Folder: v.folder, ReadOnly: v.parts[0].ReadOnly, NoRootSquash: v.parts[0].NoRootSquash,
	}
	if v.folder == "" {
		e.Disks = make([]*target.Disk, slices.Max(v.luns())+1)
		for lun, d := range v.disks {
			e.Disks[lun] = d.Disk
		}
	}
	return e
}

// servedDisk is a disk and its storage.
type servedDisk struct {
	*target.Disk
	owned storage // nil for a caller's back end

	measuring sync.Mutex // keeps the storage open
	closed    bool       // under measuring
}

func (s *Server) openDisk(p part) (d *servedDisk, err error) {
	d = &servedDisk{}
	backend := p.Backend
	if backend == nil {
		if d.owned, err = p.open(); err != nil {
			return nil, err
		}
		backend = d.owned
	}
	if d.Disk, err = s.catalog.NewDisk(p.Name, backend, target.DiskOptions{BlockSize: p.BlockSize, ReadOnly: p.ReadOnly}); err != nil {
		d.discard()
		return nil, err
	}
	return d, nil
}

// discard closes a disk that no host has seen.
func (d *servedDisk) discard() {
	if d.owned != nil {
		_ = d.owned.Close() // nothing was written
	}
}

func (d *servedDisk) resize(size int64) error {
	d.measuring.Lock()
	defer d.measuring.Unlock()
	if d.closed {
		return fmt.Errorf("%w: %q", ErrNotFound, d.Name)
	}
	return d.Resize(size)
}

// close waits for the I/O under way, however long it takes, and flushes.
func (d *servedDisk) close() error {
	err := d.Close()
	d.measuring.Lock()
	defer d.measuring.Unlock()
	if d.closed = true; d.owned != nil {
		err = errors.Join(err, d.owned.Close())
	}
	return err
}
