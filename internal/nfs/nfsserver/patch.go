package nfsserver

import "github.com/millrace-storage/millrace/internal/nfs/folder"

// maxPatch is how many bytes are written before their replies leave, so that the host can send more.
const maxPatch = 96 << 10

// patch is the writes that have arrived together for one file in memory. They are done, and wait for their replies.
type patch struct {
	folder.Patch
	writes    []*request
	bytes     int
	open      bool
	scheduled bool
}

// add reports whether it has taken the write.
func (p *patch) add(r *request) bool {
	if !p.Of(&r.handle) {
		p.end()
		file, err := r.open(true)
		if err != nil {
			return false
		}
		if p.open = p.Begin(file); !p.open {
			file.Release()
			return false
		}
	}
	if r.conn.closed.Load() || !p.Write(&r.write) {
		p.end()
		return false
	}
	p.writes = append(p.writes, r)
	if p.bytes += len(r.write.Data); p.bytes >= maxPatch {
		p.end()
	} else if !p.scheduled {
		p.scheduled = true
		r.conn.endpoint.Vector.Defer(p)
	}
	return true
}

func (p *patch) Run() {
	p.scheduled = false
	p.end()
}

func (p *patch) end() {
	if !p.open {
		return
	}
	change, verifier, err := p.End()
	done := p.writes
	p.open, p.writes, p.bytes = false, done[:0], 0
	for _, r := range done {
		r.write.Err = err
		r.concludeWrite(change, verifier)
		r.reply()
	}
}
