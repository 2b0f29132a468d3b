package millrace

import (
	"fmt"
	"maps"
)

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
	v := now.withPlan(p)
	v.folder = o.folder
	maps.Copy(v.disks, o.disks)
	return v, nil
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
