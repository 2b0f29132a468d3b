package millrace

import (
	"context"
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
	_, err := d.Close(context.Background())
	d.measuring.Lock()
	defer d.measuring.Unlock()
	if d.closed = true; d.owned != nil {
		err = errors.Join(err, d.owned.Close())
	}
	return err
}

// opening is one try at the storage that a volume lacks: all of it, or none. It runs on a goroutine of its
// own, since storage may hang.
type opening struct {
	plan *plan
	done chan struct{}
	// After done:
	folder string
	disks  map[int]*servedDisk
	err    error
}

// startOpening opens what p has beyond the volume that is served now, which may be nil.
func (s *Server) startOpening(p *plan, now *served) *opening {
	o := &opening{plan: p, done: make(chan struct{}), disks: map[int]*servedDisk{}}
	go func() {
		defer close(o.done)
		if first := p.parts[0]; now == nil {
			o.folder = first.folder()
		} else {
			o.folder = now.folder
		}
		for _, lun := range p.luns() {
			var d *servedDisk
			var err error
			switch {
			case o.folder != "" && lun > 0:
				err = fmt.Errorf("%s is a folder, and cannot have disks", p.name)
			case o.folder != "" || now != nil && now.disks[lun] != nil:
				continue
			default:
				d, err = s.openDisk(p.parts[lun])
			}
			if err != nil {
				o.discard()
				o.err = blame(err, p.parts[lun].key, "source")
				return
			}
			o.disks[lun] = d
		}
	}()
	return o
}

// result returns the volume with its new disks and those that it keeps.
func (o *opening) result(p *plan, now *served) (*served, error) {
	if !isDone(o.done) {
		return nil, blame(fmt.Errorf("the storage of %s does not answer", p.name), "volume", p.index, "source")
	}
	if o.err != nil {
		return nil, o.err
	}
	v := now.under(p)
	v.folder = o.folder
	maps.Copy(v.disks, o.disks)
	return v, nil
}

// under returns the volume with other settings, and those of its disks that they keep. It takes a nil v.
func (v *served) under(p *plan) *served {
	next := &served{plan: p, disks: map[int]*servedDisk{}}
	if v != nil {
		next.folder = v.folder
		maps.Copy(next.disks, v.disks)
		maps.DeleteFunc(next.disks, func(lun int, _ *servedDisk) bool { _, kept := p.parts[lun]; return !kept })
	}
	return next
}

func (o *opening) discard() {
	for _, d := range o.disks {
		d.discard()
	}
	o.disks = nil
}

// abandon closes what was opened: at once, so that its lock is free for another try, or else when it arrives.
func (o *opening) abandon() {
	if isDone(o.done) {
		o.discard()
		return
	}
	go func() {
		<-o.done
		o.discard()
	}()
}
